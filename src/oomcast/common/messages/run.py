"""What `oomcast run` says around the job's own output."""

MESSAGES = {
    "run.no_command": (
        "Give the command to run, for example: oomcast run -- python train.py",
        "请给出要运行的命令，例如：oomcast run -- python train.py",
    ),
    "run.watch_and_skip": (
        "--skip-rows needs the guard, which --watch-only turns off.",
        "--skip-rows 需要保护功能，而 --watch-only 会关闭它。",
    ),
    "run.one_virtual": (
        "--virtual-gpu takes the name of one card. The command's launcher sets how many run.",
        "--virtual-gpu 只接受一张卡的名称，卡数由命令的启动器决定。",
    ),
    "run.rank": ("[rank {rank}] {message}", "[进程 {rank}] {message}"),
    "run.finished": ("Finished after {steps:,} step(s).", "已完成，共 {steps:,} 步。"),
    "run.finished_unseen": ("Finished.", "已完成。"),
    "run.failed": (
        "The job ended with exit code {code} after {steps:,} step(s), and no lack of GPU memory was seen.",
        "任务在 {steps:,} 步后以退出码 {code} 结束，未发现显存不足。",
    ),
    "run.signalled": (
        "The job was ended by {signal} after {steps:,} step(s).",
        "任务在 {steps:,} 步后被 {signal} 终止。",
    ),
    "run.killed": (
        "If you did not send it, RAM probably ran out: see `dmesg`.",
        "如果不是你发送的，多半是内存耗尽：请查看 `dmesg`。",
    ),
    "run.oom": ("OUT OF MEMORY after {steps:,} step(s).", "显存不足，已完成 {steps:,} 步。"),
    "run.oom_at": (
        "OUT OF MEMORY after {steps:,} step(s), on GPU {gpu} in {phase}, asking for {size:size}.",
        "显存不足：已完成 {steps:,} 步，GPU {gpu} 在{phase}阶段申请 {size:size} 时失败。",
    ),
    "run.phase_setup": ("set-up", "准备"),
    "run.phase_forward": ("forward", "前向"),
    "run.phase_backward": ("backward", "反向"),
    "run.phase_optimizer": (
        "the optimizer's update, which is never retried",
        "优化器更新（从不重试）",
    ),
    "run.phase_evaluation": ("evaluation", "评估"),
    "run.phase_checkpoint": ("saving or loading", "保存或加载"),
    "run.cause": ("Why: {title}. {evidence}", "原因：{title}。{evidence}"),
    "run.also": ("Also: {title}. {evidence}", "另外：{title}。{evidence}"),
    "run.tagged": ("{title} {tag}", "{title} {tag}"),
    "run.blame": (
        "Rows to blame, longest first: {rows} (padded to {length:,} tokens).",
        "相关的数据行（从长到短）：{rows}（填充到 {length:,} 个 token）。",
    ),
    "run.peak": (
        "Peak: {allocated:size} allocated and {reserved:size} reserved, of {limit:size}.",
        "峰值：已分配 {allocated:size}，已保留 {reserved:size}，上限 {limit:size}。",
    ),
    "run.means": (
        "Means used, and in how many steps or evaluations: {means}.",
        "所用手段及其步数或评估次数：{means}。",
    ),
    "run.count": ("{name} {count:,}", "{name} {count:,}"),
    "run.redone": ("Steps were redone {count:,} time(s).", "共重做 {count:,} 次。"),
    "run.skipped": (
        "The training is NOT the same: {count:,} time(s) rows were skipped ({rows}).",
        "训练与原来不同：跳过了 {count:,} 次数据（{rows}）。",
    ),
    "run.unneeded": ("No batch needed the guard's help.", "没有批次需要保护手段。"),
    "run.unguarded": (
        "Only watched: the guard needs a Trainer, or `oomcast.Guard` in the loop.",
        "仅做了监视：保护功能需要 Trainer，或在循环中使用 `oomcast.Guard`。",
    ),
    "run.section_summary": ("Summary", "概要"),
    "run.section_events": ("On the way", "运行过程"),
    "run.next_report": ("See each step:", "查看每一步："),
    "run.next_plan": ("Find a fix that is forecast to fit:", "寻找经预测可行的修改方案："),
}
