"""Messages of `oomcast run`: errors in its options, and the summary after the job's own output."""

MESSAGES = {
    "run.no_command": (
        "Give the command to run, for example: oomcast run -- python train.py",
        "请给出要运行的命令，例如：oomcast run -- python train.py",
    ),
    "run.watch_and_skip": (
        "--skip-rows needs the guard, which --watch-only turns off.",
        "--skip-rows 需要显存保护，而 --watch-only 会关闭它。",
    ),
    "run.one_virtual": (
        "--virtual-gpu takes the name of one GPU, with no count. The command's launcher decides how many are used.",
        "--virtual-gpu 只接受显卡名称，不能带卡数；卡数由命令中的启动器决定。",
    ),
    "run.rank": ("[rank {rank}] {message}", "[rank {rank}] {message}"),
    "run.finished": ("Finished after {steps:,} step(s).", "已完成，共 {steps:,} 步。"),
    "run.finished_unseen": ("Finished.", "已完成。"),
    "run.failed": (
        "The job ended with exit code {code} after {steps:,} step(s), and oomcast did not see it run out of GPU memory.",
        "任务在 {steps:,} 步后以退出码 {code} 结束，未发现显存不足。",
    ),
    "run.signalled": (
        "The job was ended by {signal} after {steps:,} step(s).",
        "任务在 {steps:,} 步后被 {signal} 终止。",
    ),
    "run.killed": (
        "If you did not kill it yourself, RAM probably ran out: see `dmesg`.",
        "如果不是你终止的，多半是内存耗尽：请查看 `dmesg`。",
    ),
    "run.oom": ("OUT OF MEMORY after {steps:,} step(s).", "显存不足，已完成 {steps:,} 步。"),
    "run.oom_at": (
        "OUT OF MEMORY after {steps:,} step(s), on GPU {gpu} in {phase}, asking for {size:size}.",
        "显存不足：已完成 {steps:,} 步，GPU {gpu} 在{phase}阶段申请 {size:size} 时失败。",
    ),
    "run.phase_setup": ("set-up", "准备"),
    "run.phase_forward": ("forward", "前向传播"),
    "run.phase_backward": ("backward", "反向传播"),
    "run.phase_optimizer": (
        "the optimizer's update, which is never retried",
        "优化器更新（不会重试）",
    ),
    "run.phase_evaluation": ("evaluation", "评估"),
    "run.phase_checkpoint": ("saving or loading", "保存或加载"),
    "run.cause": ("Why: {title}. {evidence}", "原因：{title}。{evidence}"),
    "run.also": ("Also: {title}. {evidence}", "另外：{title}。{evidence}"),
    "run.tagged": ("{title} {tag}", "{title} {tag}"),
    "run.blame": (
        "The batch's rows, longest first: {rows} (padded to {length:,} tokens).",
        "该批次的样本（从长到短）：{rows}（填充到 {length:,} 个 token）。",
    ),
    "run.peak": (
        "Peak memory: {allocated:size} allocated and {reserved:size} reserved, of {limit:size} available.",
        "显存峰值：已分配 {allocated:size}，已预留 {reserved:size}，可用 {limit:size}。",
    ),
    "run.means": (
        "Memory-saving techniques used, each with its number of steps or evaluations: {means}.",
        "用到的显存优化手段（及其步数或评估次数）：{means}。",
    ),
    "run.count": ("{name} ({count:,})", "{name}（{count:,}）"),
    "run.redone": (
        "Steps that ran out of memory were retried {count:,} time(s).",
        "因显存不足共重试 {count:,} 次。",
    ),
    "run.skipped": (
        "The training is NOT the same: rows were skipped {count:,} time(s) ({rows}).",
        "训练与原来不同：有 {count:,} 次跳过了样本（{rows}）。",
    ),
    "run.unneeded": (
        "No batch needed a memory-saving technique.",
        "所有批次都不需要显存优化手段。",
    ),
    "run.unguarded": (
        "The job was monitored but not guarded: the guard needs a Trainer, or `oomcast.Guard` in the training loop.",
        "只做了监测，未启用显存保护：显存保护需要 Trainer，或在训练循环中使用 `oomcast.Guard`。",
    ),
    "run.section_summary": ("Summary", "概要"),
    "run.section_events": ("During the run", "运行过程"),
    "run.next_report": ("See each step:", "查看每一步："),
    "run.next_plan": ("Find a fix that is forecast to fit:", "寻找经预测可行的修改方案："),
}
