"""Messages of `oomcast plan`'s report: the verdict, its sections, and what to do next."""

MESSAGES = {
    # The verdict
    "plan.fits": (
        "FITS on {cards}: needs {needs:size}, with {spare:size} to spare",
        "放得下：{cards}，需要 {needs:size}，余量 {spare:size}",
    ),
    "plan.tight": (
        "TIGHT on {cards}: needs {needs:size}, with {spare:size} to spare",
        "勉强放得下：{cards}，需要 {needs:size}，余量 {spare:size}",
    ),
    "plan.tight_cache": (
        "TIGHT on {cards}: needs {needs:size}, and PyTorch's cache may fill the other {spare:size}",
        "勉强放得下：{cards}，需要 {needs:size}，其余 {spare:size} 可能被 PyTorch 的缓存占满",
    ),
    "plan.fits_so_far": (
        "FITS SO FAR on {cards}, for {how_far}: needs {needs:size}, with {spare:size} to spare",
        "目前放得下：{cards}，已覆盖{how_far}，需要 {needs:size}，余量 {spare:size}",
    ),
    "plan.fits_untrained": (
        "FITS on {cards}, though it takes no training step: needs {needs:size}, with {spare:size} to spare",
        "放得下（但没有执行任何训练步）：{cards}，需要 {needs:size}，余量 {spare:size}",
    ),
    "plan.far_steps": (
        "the first {steps:,} steps",
        "前 {steps:,} 步",
    ),
    "plan.far_steps_of": (
        "{steps:,} of {total:,} steps",
        "全部 {total:,} 步中的 {steps:,} 步",
    ),
    "plan.far_job": (
        "{steps} of job {number}",
        "任务 {number} 的{steps}",
    ),
    "plan.will_crash": (
        "WILL CRASH at {site}, {when}",
        "任务会崩溃：位于 {site}，{when}",
    ),
    "plan.before_steps": (
        "before its first step",
        "在第一步完成之前",
    ),
    "plan.after_step": (
        "after step {step:,}",
        "在第 {step:,} 步之后",
    ),
    "plan.in_job": (
        "{verdict} (job {number} of {count})",
        "{verdict}（{count} 个任务中的第 {number} 个）",
    ),
    "plan.in_largest_job": (
        "{verdict} (the largest of {count} jobs)",
        "{verdict}（{count} 个任务中最大的一个）",
    ),
    "plan.oom": ("OUT OF MEMORY {when} on {where}", "显存不足：{where}，{when}"),
    "plan.oom_guarded": (
        "OUT OF MEMORY on {cards}, even under `oomcast run`",
        "显存不足：{cards}，即使使用 `oomcast run` 也放不下",
    ),
    "plan.unknown": ("UNKNOWN whether it fits on {cards}", "无法判断是否放得下：{cards}"),
    "plan.card": ("{name} ({size:size})", "{name}（{size:size}）"),
    "plan.cards": ("{count} x {name} ({size:size} each)", "{count} x {name}（每张 {size:size}）"),
    "plan.limited": (
        "{cards}, limited to {limit:size} plus CUDA overhead",
        "{cards}，上限为 {limit:size} 加 CUDA 开销",
    ),
    "plan.gpu_of": ("GPU {gpu} of {cards}", "{cards}中的 GPU {gpu}"),
    "plan.step": ("at step {step:,}", "发生在第 {step:,} 步"),
    "plan.step_of": ("at step {step:,} of {total:,}", "发生在第 {step:,} 步（共 {total:,} 步）"),
    "plan.in_setup": ("before the first step", "发生在训练开始之前"),
    "plan.in_evaluation": ("in evaluation after step {step:,}", "发生在第 {step:,} 步之后的评估中"),
    "plan.in_checkpoint": (
        "at the checkpoint after step {step:,}",
        "发生在第 {step:,} 步之后读写检查点时",
    ),
    # A command with several jobs
    "plan.job_line": ("{number}. {command}: {outcome}", "{number}. {command}：{outcome}"),
    "plan.job_fits": ("fits, and needs {needs:size}.", "放得下，需要 {needs:size}。"),
    "plan.job_tight": ("tight, and needs {needs:size}.", "勉强放得下，需要 {needs:size}。"),
    "plan.job_so_far": (
        "fits for {how_far}, and needs {needs:size}.",
        "已覆盖的{how_far}放得下，需要 {needs:size}。",
    ),
    "plan.job_oom": ("out of memory.", "显存不足。"),
    "plan.job_oom_at": (
        "out of memory {when}, and needs {needs:size}.",
        "显存不足，{when}，需要 {needs:size}。",
    ),
    "plan.job_crashes": ("will crash. {why}", "会崩溃。{why}"),
    "plan.job_unknown": ("unknown. {why}", "无法判断。{why}"),
    "plan.of_job": ("Job {number}: {what}", "任务 {number}：{what}"),
    "plan.still_running": (
        "The command was still running when the forecast stopped, so any later job of it is not covered. Forecast that job by itself, or raise --time-budget.",
        "预测停止时命令仍在运行，其后的任务没有覆盖到。请单独预测那些任务，或增大 --time-budget。",
    ),
    "plan.at_once": (
        "{count} jobs run on one GPU at the same time. Each fits by itself, but if their peaks meet they need {needs:size}, and more for PyTorch's caches.",
        "有 {count} 个任务同时使用一张卡。每个任务单独都放得下，但峰值重叠时共需 {needs:size}，另加 PyTorch 的缓存。",
    ),
    # Why
    "plan.sentence": ("{words}.", "{words}。"),
    "plan.at": ("{what} ({site})", "{what}（{site}）"),
    "plan.large_parts": ("Also large: {parts}.", "占用较多的还有：{parts}。"),
    "plan.also": ("Another cause: {cause}.", "其他因素：{cause}。"),
    "plan.batch": (
        "The batch has {shape}.",
        "该批次有{shape}。",
    ),
    "plan.batch_tokens": (
        "{rows} row(s) of {length} tokens",
        " {rows} 条样本，每条 {length} 个 token",
    ),
    "plan.batch_tensor": (
        "a tensor of shape [{shape}]",
        "一个形状为 [{shape}] 的张量",
    ),
    "plan.batch_row": (
        "The batch has {shape}, and its longest is dataset row {row:,} (counting from 0).",
        "该批次有{shape}，其中最长的是数据集的第 {row:,} 条（从 0 开始计）。",
    ),
    "plan.fragmentation_sooner": (
        "Without fragmentation, it would only fail later.",
        "即使没有显存碎片，也只是推迟失败。",
    ),
    "plan.leak_site": (
        "The leaked tensors are allocated at {site}.",
        "泄漏的张量是在 {site} 分配的。",
    ),
    "plan.later_one": ("One later step would fail too.", "之后还有 1 步也会失败。"),
    "plan.later": ("{count:,} later steps would fail too.", "之后还有 {count:,} 步也会失败。"),
    "plan.to_finish": (
        "To finish, the job needs at least {needs:size} with CUDA overhead, and the GPU has {room:size}.",
        "连同 CUDA 开销，跑完全程至少需要 {needs:size}，而显卡只有 {room:size}。",
    ),
    "plan.to_finish_limited": (
        "To finish, the job needs at least {needs:size} with CUDA overhead, and the limit plus that overhead is {room:size}.",
        "连同 CUDA 开销，跑完全程至少需要 {needs:size}，而上限加上这部分开销只有 {room:size}。",
    ),
    "plan.to_finish_packed": (
        "Without fragmentation, the job would need {needs:size} of {room:size}, both with CUDA overhead.",
        "若没有显存碎片，任务只需 {room:size} 中的 {needs:size}（均含 CUDA 开销）。",
    ),
    "plan.little_spare": (
        "Only {spare:size} is left at the peak, which is within the forecast's margin of error.",
        "峰值时只剩 {spare:size}，已在预测的误差范围之内。",
    ),
    "plan.order_of_allocations": (
        "It would not fit in {less:size} less, and on some models PyTorch's cache has wasted that much more than was forecast.",
        "显存再少 {less:size} 就放不下了，而在某些模型上，PyTorch 缓存的浪费曾比预测多出这么多。",
    ),
    "plan.cache_full": (
        "PyTorch's cache fills the GPU, so a little more fragmentation would make the job fail.",
        "PyTorch 的缓存已占满整张卡，碎片再多一点就会失败。",
    ),
    "plan.streams": (
        "Depending on the timing of CUDA streams, PyTorch may try to reserve up to {most:size}, and would then pause to free its cache.",
        "取决于各 CUDA 流的时序，PyTorch 最多可能预留 {most:size}，届时需要停下来释放缓存。",
    ),
    "plan.partly": (
        "Only {steps:,} of {total:,} steps were covered, and a longer batch may come later. Raise --time-budget to cover more.",
        "只覆盖了 {total:,} 步中的 {steps:,} 步，后面可能还有更长的批次。增大 --time-budget 可覆盖更多。",
    ),
    "plan.stopped_itself": (
        "The script itself stopped training after {steps:,} of {total:,} steps. If a real run goes further, a heavier step may come.",
        "脚本在 {total:,} 步中的第 {steps:,} 步后自行停止了训练。如果真实运行继续下去，后面可能还有更重的步。",
    ),
    "plan.crash_theirs": (
        "Your script raised {type}: {message}",
        "你的脚本抛出了 {type}：{message}",
    ),
    "plan.crash_ours": (
        "oomcast's virtual GPU failed; this is not a fault in your script. {type}: {message}",
        "oomcast 的虚拟 GPU 出错了，这不是你的脚本的问题。{type}：{message}",
    ),
    "plan.doubt_placeholder": (
        "That line checks a value which a dry run does not compute, so your script may not be at fault.",
        "这一行检查的是试运行不计算的数值，所以未必是你的脚本的问题。",
    ),
    "plan.doubt_vllm": (
        "It was raised by code that drives vLLM, for which a stand-in is used, so your script may not be at fault.",
        "异常来自调用 vLLM 的代码，而这里用的是 vLLM 的替身，所以未必是你的脚本的问题。",
    ),
    "plan.doubt_barrier": (
        "A dry run may not write to your files, so your script may not be at fault.",
        "试运行不能写入你的文件，所以未必是你的脚本的问题。",
    ),
    "plan.doubt_cut_short": (
        "Earlier training was stopped at the time budget, and may not have saved what a real run would, so your script may not be at fault. Raise --time-budget.",
        "之前的训练因时间预算用完而提前停止，可能没有保存真实运行会保存的内容，所以未必是你的脚本的问题。请增大 --time-budget。",
    ),
    "plan.crashes_later": (
        "With enough memory, the job would go on to raise {type} at {site}.",
        "即使显存足够，任务随后也会在 {site} 抛出 {type}。",
    ),
    "plan.until_bug": (
        "The job still goes on to raise {type} at {site}, and nothing after that was forecast.",
        "任务随后仍会在 {site} 抛出 {type}，此后的部分未被预测。",
    ),
    "plan.caught": (
        "The script ended early, {when}: it caught an exception from {site}, and did no more work.",
        "脚本提前结束了（{when}）：它捕获了来自 {site} 的异常，之后没有再做任何计算。",
    ),
    "plan.stayed_on_cpu": (
        "The model stayed on the CPU: the job trains, but none of the weights that it updates are on the GPU. Move the model and its batches there, as with `model.to('cuda')`.",
        "模型留在了 CPU 上：任务在训练，但它更新的权重都不在 GPU 上。请把模型和批次移到 GPU，例如 `model.to('cuda')`。",
    ),
    "plan.never_stepped": (
        "The script ended early: it made an optimizer, but never took a training step.",
        "脚本提前结束了：它创建了优化器，却没有执行任何训练步。",
    ),
    "plan.never_ran": (
        "The script ended early: it put tensors on the GPU, but never ran a model there.",
        "脚本提前结束了：它把张量放到了 GPU 上，却没有在上面运行任何模型。",
    ),
    "plan.exit_code": (
        "The command ended with exit code {code} before the forecast was complete.",
        "预测尚未完成，命令就以退出码 {code} 结束了。",
    ),
    "plan.cut_off": (
        "The capture is incomplete: it ends before the forecast does.",
        "记录文件不完整，预测还没有结束它就中断了。",
    ),
    "plan.unfinished": (
        "The job ended before the forecast was complete.",
        "预测尚未完成，任务就结束了。",
    ),
    "plan.no_gpu_used": (
        "The job never put a tensor on the GPU, so there is nothing to forecast. Check that the command trains, and is not set to use the CPU.",
        "该任务没有把任何张量放到 GPU 上，因此无从预测。请确认这条命令确实会训练，并且没有被设置为使用 CPU。",
    ),
    "plan.too_old": (
        "This job uses {library} {version}, and forecasts need {needed} or later. `oomcast plan --model NAME`, from a newer environment, estimates the same settings; `oomcast explain` works with any version.",
        "该任务使用 {library} {version}，而预测需要 {needed} 或更高版本。可在较新的环境中用 `oomcast plan --model NAME` 估算同样的配置；`oomcast explain` 不受版本限制。",
    ),
    # Sections
    "plan.label_jobs": ("Jobs", "各任务"),
    "plan.label_rollout": ("Rollout", "Rollout"),
    "plan.label_engine": ("vLLM", "vLLM"),
    "plan.label_why": ("Why", "原因"),
    "plan.label_peak": ("Peak", "峰值"),
    "plan.label_largest": ("Largest", "最大张量"),
    "plan.label_each": ("Per GPU", "各卡"),
    "plan.label_ram": ("RAM", "内存"),
    "plan.label_guard": ("Guard", "显存保护"),
    "plan.label_found": ("Found", "发现"),
    "plan.label_assumed": ("Assumed", "前提"),
    "plan.label_covered": ("Covered", "覆盖范围"),
    "plan.label_futile": ("No help", "无效做法"),
    "plan.label_cards": ("GPUs", "可用显卡"),
    "plan.label_time": ("Time", "耗时"),
    "plan.label_fastest": ("Fastest", "最快设置"),
    "plan.label_fixes": ("Fixes", "解决办法"),
    "plan.label_most": ("Limit", "上限"),
    "plan.label_output": ("Output", "输出"),
    "plan.last_lines": ("The last lines:", "最后几行："),
    "plan.peak_at": (
        "{size:size} of tensors, in step {step:,} ({phase}).",
        "张量共 {size:size}，出现在第 {step:,} 步（{phase}）。",
    ),
    "plan.peak": ("{size:size} of tensors.", "张量共 {size:size}。"),
    "plan.peak_setup": (
        "{size:size} of tensors, before the first step.",
        "张量共 {size:size}，出现在训练开始之前。",
    ),
    "plan.reserved": ("PyTorch reserves up to {most:size}.", "PyTorch 最多预留 {most:size}。"),
    "plan.reserved_range": (
        "PyTorch reserves {least:size} to {most:size}.",
        "PyTorch 会预留 {least:size} 至 {most:size}。",
    ),
    "plan.whole_pages": (
        "Expandable segments are reserved in whole pages, so PyTorch can pass its limit by part of a page.",
        "可扩展段按整页预留，因此 PyTorch 可能超出上限不到一页。",
    ),
    "plan.blas_workspace": ("cuBLAS workspace", "cuBLAS 工作区"),
    "plan.workspace": ("a kernel's workspace", "内核的工作区"),
    "plan.kind_weights": ("weights", "权重"),
    "plan.kind_gradients": ("gradients", "梯度"),
    "plan.kind_optimizer": ("optimizer state", "优化器状态"),
    "plan.kind_activations": ("activations", "激活值"),
    "plan.kind_attention": ("attention", "注意力"),
    "plan.kind_logits": ("logits", "logits"),
    "plan.kind_buffers": ("buffers", "缓冲区"),
    "plan.kind_engine": ("rollout engine", "rollout 引擎"),
    "plan.kind_cached": ("cached, unused", "已缓存未使用"),
    "plan.kind_overhead": ("CUDA overhead", "CUDA 开销"),
    "plan.phase_setup": ("set-up", "准备阶段"),
    "plan.phase_forward": ("forward", "前向传播"),
    "plan.phase_backward": ("backward", "反向传播"),
    "plan.phase_optimizer": ("optimizer", "参数更新"),
    "plan.phase_checkpoint": ("checkpoint", "读写检查点"),
    "plan.phase_training": ("training", "训练"),
    "plan.phase_evaluation": ("evaluation", "评估"),
    "plan.phase_generation": ("generation", "生成"),
    "plan.phase_reward": ("reward", "奖励计算"),
    "plan.phase_reference": ("reference pass", "参考模型前向"),
    "plan.phase_update": ("update", "策略更新"),
    "plan.phase_saving": ("saving", "保存"),
    "plan.host": ("In RAM, each node holds {stages}.", "每个节点的内存在{stages}。"),
    "plan.host_loading": ("{size:size} while loading", "加载时占用 {size:size}"),
    "plan.host_training": ("{size:size} while training", "训练时占用 {size:size}"),
    "plan.host_saving": ("{size:size} while saving", "保存时占用 {size:size}"),
    "plan.ram_saving": (
        "RAM will run out while saving: with the gathered model the job needs {needs:size}, and a node has {ram:size}.",
        "保存模型时内存会耗尽：加上汇总后的模型共需 {needs:size}，而节点只有 {ram:size}。",
    ),
    "plan.ram_loading": (
        "RAM will run out while loading: {ranks} rank(s) need {needs:size}, and a node has {ram:size}.",
        "加载模型时内存会耗尽：{ranks} 个 rank 共需 {needs:size}，而节点只有 {ram:size}。",
    ),
    "plan.ram_training": (
        "RAM will run out while training: {ranks} rank(s) keep {needs:size} there, and a node has {ram:size}.",
        "训练时内存会耗尽：{ranks} 个 rank 共需 {needs:size}，而节点只有 {ram:size}。",
    ),
    # Assumed and covered
    "plan.ran_as": ("{parts}.", "{parts}。"),
    "plan.as_weights": ("{dtype} weights", "{dtype} 权重"),
    "plan.as_batch": (
        "micro-batch size {rows}, gradient accumulation {times}",
        "微批次大小 {rows}、梯度累积 {times}",
    ),
    "plan.as_attention": ("{kernel} attention", "{kernel} 注意力"),
    "plan.as_checkpointing": ("gradient checkpointing", "开启梯度检查点"),
    "plan.as_saving_all": ("no gradient checkpointing", "未开启梯度检查点"),
    "plan.as_offload": ("offloading {what}", "卸载 {what}"),
    "plan.as_default_allocator": ("default allocator", "默认分配器"),
    "plan.card_local": (
        "The forecast is for this machine's GPUs, {count} x {card}, with nothing else running on them.",
        "按本机的显卡（{count} x {card}）预测，并假定上面没有其他任务。",
    ),
    "plan.card_assumed": (
        "No --gpu was given and this machine has no GPU, so the forecast is for {card}.",
        "未指定 --gpu，本机也没有显卡，因此按 {card} 预测。",
    ),
    "plan.card_not_measured": (
        "The memory figures for {card} were not measured on a real one.",
        "{card} 的显存参数未经实测。",
    ),
    "plan.set_applied": ("Changed by --set: {changes}.", "通过 --set 修改了：{changes}。"),
    "plan.covered_steps_of": (
        "{steps:,} of {total:,} steps{how}:",
        "{total:,} 步中的 {steps:,} 步{how}：",
    ),
    "plan.covered_steps": (
        "{steps:,} steps{how}:",
        "{steps:,} 步{how}：",
    ),
    "plan.replayed": (
        " ({ran:,} executed, the rest replayed)",
        "（实际执行 {ran:,} 步，其余为重放）",
    ),
    "plan.covered_no_steps": ("The job took no optimizer step.", "该任务没有执行任何参数更新。"),
    "plan.rest_is_bounded": (
        "None of the remaining steps can be heavier.",
        "其余各步都不会更重。",
    ),
    "plan.trainings": (
        "That adds up {count} trainings. Elsewhere in this report, each Trainer counts its steps from 1.",
        "这是 {count} 次训练的总和。报告其他地方的步数，每个 Trainer 都从 1 开始数。",
    ),
    "plan.resumed": ("It resumes at step {step:,}.", "从第 {step:,} 步恢复训练。"),
    "plan.order_unknown": (
        "The order of the batches is not seeded, so in a real run they will come at different steps.",
        "批次顺序没有固定随机种子，真实运行时各批次出现在哪一步会有所不同。",
    ),
    "plan.no_margin_fix": (
        "No fix was found that leaves a safe margin, in {count} further forecast(s).",
        "又做了 {count} 次预测，没有找到能留出足够余量的办法。",
    ),
    "plan.fixes_out_of_time": (
        "{none} In {count} of them, time ran out before the step at which the job needs most. Raise --time-budget.",
        "{none}其中 {count} 次还没到显存需求最大的那一步，时间就用完了。请调大 --time-budget。",
    ),
    "plan.would_do": ("should fit", "应该可以"),
    "plan.might_do": ("might fit", "也许可以"),
    "plan.no_card_would_do": (
        "No single GPU that oomcast knows is large enough.",
        "oomcast 已知的显卡中没有哪一张足够大。",
    ),
    # The most that can be done
    "plan.most_batch": (
        "The largest batch size found to fit is {value} (needs {needs:size}).",
        "经验证放得下的最大批大小是 {value}（需要 {needs:size}）。",
    ),
    "plan.most_length": (
        "The longest sequence found to fit is {value:,} tokens (needs {needs:size}).",
        "经验证放得下的最大长度是 {value:,} 个 token（需要 {needs:size}）。",
    ),
    "plan.most_card": (
        "The smallest GPU that fits is {value} (needs {needs:size}).",
        "放得下的最小显卡是 {value}（需要 {needs:size}）。",
    ),
    "plan.most_batch_none": ("No batch size that was tried fits.", "尝试过的批大小都放不下。"),
    "plan.most_length_none": ("No length that was tried fits.", "尝试过的长度都放不下。"),
    "plan.most_card_none": (
        "No GPU that oomcast knows is large enough.",
        "oomcast 已知的显卡中没有哪一张足够大。",
    ),
    "plan.most_fails": ("{value} does not fit.", "{value} 放不下。"),
    "plan.most_fails_how": (
        "{value} does not fit: {outcome}. {cause}.",
        "{value} 放不下：{outcome}。{cause}。",
    ),
    "plan.most_all_rows": (
        "That is the job's longest batch, so no row needs truncating.",
        "这已是该任务最长的批次，无需截断。",
    ),
    "plan.most_unreachable": (
        "The search stopped: the job could not be forecast with this setting changed.",
        "搜索已停止：无法在修改该设置后预测此任务。",
    ),
    # Progress, and what to do next
    "plan.forecasting": ("Running the job on a virtual GPU", "正在虚拟 GPU 上运行任务"),
    "plan.screening": ("Screening {change}", "正在初筛：{change}"),
    "plan.trying": ("Trying {change}", "正在验证：{change}"),
    "plan.next_report": (
        "Please report this, with the output of:",
        "请反馈这个问题，并附上以下命令的输出：",
    ),
    "plan.next_mend": (
        "Fix that, or see all of the job's output with:",
        "请先解决上述问题，或用以下命令查看任务的完整输出：",
    ),
    "plan.next_output": (
        "See all of the job's output with:",
        "用以下命令查看任务的完整输出：",
    ),
    "plan.next_every_step": (
        "Execute every step, and skip none:",
        "实际执行每一步，不跳过任何一步：",
    ),
    "plan.next_real": (
        "A dry run cannot settle this. A real run can, guarded against running out of memory:",
        "试运行无法确定这一点。可以真实运行一次，并防止显存不足：",
    ),
    "plan.next_keep": (
        "Make the same change in the job itself, then check it:",
        "在任务本身中做同样的修改后再次确认：",
    ),
    "plan.next_script": (
        "Once you have a training script, forecast the script itself:",
        "写好脚本之后，可直接对它做预测：",
    ),
    "plan.next_card": ("Check it on a specific GPU:", "指定显卡来确认："),
    "plan.next_fixed": ("With fix 1:", "采用办法 1："),
    "plan.next_edit": ("Apply one of the fixes, then check it:", "采用其中一个办法后再次确认："),
    "plan.next_size": ("Find a GPU that fits:", "查找放得下的显卡："),
    "plan.next_most": ("Find the largest batch:", "查找最大的批大小："),
    "plan.next_run": (
        "Start training, guarded against running out of memory:",
        "开始训练，并防止意外的显存不足：",
    ),
    "plan.data_parallel": (
        "One process sees {count} GPUs, so the model runs in nn.DataParallel, not DDP: it is copied to every GPU at each step, and GPU 0 also collects the outputs and gradients.",
        "单个进程看到了 {count} 张卡，因此模型运行在 nn.DataParallel 而不是 DDP 下：每一步都要把模型复制到各张卡上，GPU 0 还要汇总所有输出和梯度。",
    ),
    "plan.device_map": (
        "One process sees {count} GPUs, and a device map spreads the layers over them: the GPUs work one at a time, and each must hold its layers' activations for the whole batch.",
        "单个进程看到了 {count} 张卡，device map 把各层分散到了这些卡上：各卡轮流工作，每张卡都要为自己的那些层保存整个批次的激活值。",
    ),
    "plan.one_card_used": (
        "The job uses only one of the {count} GPUs. To use the others, start it with a launcher such as torchrun.",
        "该任务只用到了 {count} 张卡中的一张。要用上其余的卡，需要 torchrun 之类的启动器。",
    ),
    "plan.slow_leak": (
        "The job leaks {size:size} a step ({where}), though not enough to fail in this run.",
        "每一步泄漏 {size:size}（{where}），不过在本次运行中还不至于失败。",
    ),
    "plan.slow_leak_fatal": (
        "A longer run would fail at about step {step:,}.",
        "如果训练更久，大约会在第 {step:,} 步失败。",
    ),
    "plan.cut_short": (
        "Time ran out after {steps:,} steps, and a longer batch may come later. Raise --time-budget to cover more.",
        "覆盖 {steps:,} 步后时间用尽，后面可能还有更长的批次。增大 --time-budget 可覆盖更多。",
    ),
    "plan.more_alike": (
        "{count} more like these are in the JSON.",
        "另有 {count} 条类似内容，见 JSON 输出。",
    ),
    "plan.next_search": (
        "Search for fixes:",
        "查找解决办法：",
    ),
    "plan.next_recipe": (
        "Run this with your own model and settings filled in:",
        "把下面的模型和设置换成你自己的：",
    ),
}
