MESSAGES = {
    # The verdict
    "fits": (
        "FITS on {cards}: needs {needs:size}, with {spare:size} to spare",
        "放得下：{cards}，需要 {needs:size}，余量 {spare:size}",
    ),
    "tight": (
        "TIGHT on {cards}: needs {needs:size}, with {spare:size} to spare",
        "勉强放得下：{cards}，需要 {needs:size}，余量 {spare:size}",
    ),
    "oom": ("OUT OF MEMORY {when} on {where}", "显存不足：{where}，{when}"),
    "oom_guarded": (
        "OUT OF MEMORY on {cards}, even under `oomcast run`",
        "显存不足：{cards}，即使使用 `oomcast run` 也放不下",
    ),
    "unknown": ("UNKNOWN whether it fits on {cards}", "无法判断是否放得下：{cards}"),
    "card": ("{name} ({size:size})", "{name}（{size:size}）"),
    "cards": ("{count} x {name} ({size:size} each)", "{count} x {name}（每张 {size:size}）"),
    "limited": ("{cards}, limited to {limit:size}", "{cards}，上限 {limit:size}"),
    "gpu_of": ("GPU {gpu} of {cards}", "{cards}中的 GPU {gpu}"),
    "step": ("at step {step:,}", "发生在第 {step:,} 步"),
    "step_of": ("at step {step:,} of {total:,}", "发生在第 {step:,} 步（共 {total:,} 步）"),
    "in_setup": ("before the first step", "发生在训练开始之前"),
    "in_evaluation": ("in evaluation after step {step:,}", "发生在第 {step:,} 步之后的评估中"),
    "in_checkpoint": (
        "at the checkpoint after step {step:,}",
        "发生在第 {step:,} 步之后读写检查点时",
    ),
    # Why
    "sentence": ("{words}.", "{words}。"),
    "at": ("{what} ({site})", "{what}（{site}）"),
    "contributing": ("Also: {causes}.", "其他因素：{causes}。"),
    "batch": ("The batch is {shape}.", "该批次的形状为 {shape}。"),
    "batch_row": (
        "The batch is {shape}; its longest is dataset row {row:,} (counting from 0).",
        "该批次的形状为 {shape}，其中最长的是数据集的第 {row:,} 条（从 0 开始计）。",
    ),
    "leak_site": ("It is allocated at {site}.", "它们是在 {site} 分配的。"),
    "later_one": ("One later step would fail too.", "之后还有 1 步也会失败。"),
    "later": ("{count:,} later steps would fail too.", "之后还有 {count:,} 步也会失败。"),
    "to_finish": (
        "To finish, it needs at least {needs:size} of the {room:size} there is.",
        "跑完全程至少需要 {needs:size}，现有 {room:size}。",
    ),
    "little_spare": (
        "Only {spare:size} is left at the peak, which is within a forecast's error.",
        "峰值时只剩 {spare:size}，已在预测的误差范围之内。",
    ),
    "cache_full": (
        "PyTorch's cache fills the card, so a little more fragmentation would make it fail.",
        "PyTorch 的缓存已占满整张卡，碎片再多一点就会失败。",
    ),
    "streams": (
        "Depending on the timing of streams, PyTorch may want up to {most:size}, and would stall to release it.",
        "取决于各 CUDA 流的时序，PyTorch 最多可能预留 {most:size}，届时需要停下来释放缓存。",
    ),
    "partly": (
        "Only {steps:,} of {total:,} steps were covered, and a longer batch may come later. Raise --time-budget to cover more.",
        "只覆盖了 {total:,} 步中的 {steps:,} 步，后面可能还有更长的批次。增大 --time-budget 可覆盖更多。",
    ),
    "crash_theirs": ("Your script raised {type}: {message}", "你的脚本抛出了 {type}：{message}"),
    "crash_ours": (
        "oomcast's virtual GPU failed; this is not a fault in your script. {type}: {message}",
        "oomcast 的虚拟 GPU 出错了，这不是你的脚本的问题。{type}：{message}",
    ),
    "exit_code": (
        "The command ended with exit code {code} before the forecast was complete.",
        "预测尚未完成，命令就以退出码 {code} 结束了。",
    ),
    "cut_off": (
        "The capture ends before the forecast does.",
        "记录文件不完整，预测还没有结束它就中断了。",
    ),
    "unfinished": (
        "The job ended before the forecast was complete.",
        "预测尚未完成，任务就结束了。",
    ),
    "no_gpu_used": (
        "The job never put a tensor on the GPU, so there is nothing to judge. Check that the command trains, and is not set to use the CPU.",
        "该任务没有把任何张量放到 GPU 上，因此无从判断。请确认这条命令确实会训练，并且没有被设置为使用 CPU。",
    ),
    "too_old": (
        "This job uses {library} {version}, and forecasts need {needed} or later. `oomcast plan --model NAME`, from a newer environment, estimates the same settings; `oomcast explain` works with any version.",
        "该任务使用 {library} {version}，而预测需要 {needed} 或更高版本。可在较新的环境中用 `oomcast plan --model NAME` 估算同样的配置；`oomcast explain` 不受版本限制。",
    ),
    # Sections
    "label_why": ("Why", "原因"),
    "label_peak": ("Peak", "峰值"),
    "label_largest": ("Largest", "最大张量"),
    "label_each": ("Each", "各卡"),
    "label_ram": ("RAM", "内存"),
    "label_found": ("Found", "发现"),
    "label_assumed": ("Assumed", "前提"),
    "label_covered": ("Covered", "覆盖范围"),
    "label_futile": ("No help", "无效做法"),
    "label_cards": ("Cards", "可用显卡"),
    "label_fixes": ("Fixes", "解决办法"),
    "label_most": ("Limit", "上限"),
    "label_output": ("Output", "输出"),
    "last_lines": ("The last lines:", "最后几行："),
    "peak_at": (
        "{size:size} of tensors, in step {step:,} ({phase}).",
        "张量共 {size:size}，出现在第 {step:,} 步（{phase}）。",
    ),
    "peak_setup": (
        "{size:size} of tensors, before the first step.",
        "张量共 {size:size}，出现在训练开始之前。",
    ),
    "reserved": ("PyTorch reserves up to {most:size}.", "PyTorch 最多预留 {most:size}。"),
    "reserved_range": (
        "PyTorch reserves {least:size} to {most:size}.",
        "PyTorch 会预留 {least:size} 至 {most:size}。",
    ),
    "kind_weights": ("weights", "权重"),
    "kind_gradients": ("gradients", "梯度"),
    "kind_optimizer": ("optimizer state", "优化器状态"),
    "kind_activations": ("activations", "激活值"),
    "kind_attention": ("attention", "注意力"),
    "kind_logits": ("logits", "logits"),
    "kind_buffers": ("buffers", "缓冲区"),
    "kind_cached": ("cached, unused", "已缓存未使用"),
    "kind_overhead": ("CUDA overhead", "CUDA 开销"),
    "phase_setup": ("set-up", "准备阶段"),
    "phase_forward": ("forward", "前向传播"),
    "phase_backward": ("backward", "反向传播"),
    "phase_optimizer": ("optimizer", "参数更新"),
    "phase_checkpoint": ("checkpoint", "读写检查点"),
    "phase_training": ("training", "训练"),
    "phase_evaluation": ("evaluation", "评估"),
    "phase_generation": ("generation", "生成"),
    "phase_saving": ("saving", "保存"),
    "host": (
        "Each node holds {loading:size} while loading, and {training:size} while training.",
        "每个节点在加载时占用 {loading:size}，训练时占用 {training:size}。",
    ),
    "ram_loading": (
        "RAM will run out while loading: {ranks} rank(s) need {needs:size}, and a node has {ram:size}.",
        "加载模型时内存会耗尽：{ranks} 个进程共需 {needs:size}，而节点只有 {ram:size}。",
    ),
    "ram_training": (
        "RAM will run out while training: {ranks} rank(s) keep {needs:size} there, and a node has {ram:size}.",
        "训练时内存会耗尽：{ranks} 个进程共需 {needs:size}，而节点只有 {ram:size}。",
    ),
    # Assumed and covered
    "ran_as": ("{parts}.", "{parts}。"),
    "as_weights": ("{dtype} weights", "{dtype} 权重"),
    "as_batch": ("batch {rows} x {times}", "批大小 {rows} x {times}"),
    "as_attention": ("{kernel} attention", "{kernel} 注意力"),
    "as_checkpointing": ("checkpointing", "开启梯度检查点"),
    "as_saving_all": ("no checkpointing", "未开启梯度检查点"),
    "as_offload": ("offloading {what}", "卸载 {what}"),
    "as_default_allocator": ("default allocator", "默认分配器"),
    "card_local": (
        "This machine's cards, {count} x {card}, with nothing else running on them.",
        "使用本机的显卡（{count} x {card}），并假定上面没有其他任务。",
    ),
    "card_assumed": (
        "No --gpu was given and this machine has no card, so {card} stands in.",
        "未指定 --gpu，本机也没有显卡，因此按 {card} 预测。",
    ),
    "card_not_measured": ("The figures for {card} are not measured.", "{card} 的参数未经实测。"),
    "set_applied": ("Changed by --set: {changes}.", "通过 --set 修改了：{changes}。"),
    "covered_steps_of": (
        "{steps:,} of {total:,} steps ({ran:,} executed, the rest replayed):",
        "{total:,} 步中的 {steps:,} 步（实际执行 {ran:,} 步，其余为重放）：",
    ),
    "covered_steps": (
        "{steps:,} steps ({ran:,} executed, the rest replayed):",
        "{steps:,} 步（实际执行 {ran:,} 步，其余为重放）：",
    ),
    "covered_no_steps": ("The job took no optimizer step.", "该任务没有执行任何参数更新。"),
    "resumed": ("It resumes at step {step:,}.", "从第 {step:,} 步恢复训练。"),
    "order_unknown": (
        "The order of the batches is not seeded, so a real run meets them at other steps.",
        "批次顺序没有固定随机种子，真实运行时各批次出现在哪一步会有所不同。",
    ),
    "would_do": ("should fit", "应该可以"),
    "might_do": ("might fit", "也许可以"),
    "no_card_would_do": (
        "No single card in the table is large enough.",
        "列表中没有哪张卡足够大。",
    ),
    # The most that can be done
    "most_batch": (
        "The largest batch found to fit is {value} (needs {needs:size}).",
        "经验证放得下的最大批大小是 {value}（需要 {needs:size}）。",
    ),
    "most_length": (
        "The longest length found to fit is {value:,} tokens (needs {needs:size}).",
        "经验证放得下的最大长度是 {value:,} 个 token（需要 {needs:size}）。",
    ),
    "most_card": (
        "The smallest card that fits is {value} (needs {needs:size}).",
        "放得下的最小显卡是 {value}（需要 {needs:size}）。",
    ),
    "most_batch_none": ("No batch size that was tried fits.", "尝试过的批大小都放不下。"),
    "most_length_none": ("No length that was tried fits.", "尝试过的长度都放不下。"),
    "most_card_none": ("No card in the table is large enough.", "列表中没有哪张卡足够大。"),
    "most_fails": ("{value} does not fit.", "{value} 放不下。"),
    "most_all_rows": (
        "That is the job's longest batch: nothing needs cutting.",
        "这已是该任务最长的批次，无需截断。",
    ),
    "most_unreachable": (
        "The search stopped: the job could not be forecast with this setting changed.",
        "搜索已停止：无法在修改该设置后预测此任务。",
    ),
    # Progress, and what to do next
    "forecasting": ("Running the job on a virtual GPU", "正在虚拟 GPU 上运行任务"),
    "screening": ("Screening {change}", "正在初筛：{change}"),
    "trying": ("Trying {change}", "正在验证：{change}"),
    "next_report": (
        "If this looks like oomcast's fault, report it with the output of:",
        "如果这像是 oomcast 的问题，请附上以下命令的输出进行反馈：",
    ),
    "next_mend": ("Mend the error, then forecast again:", "修复该错误后重新预测："),
    "next_card": ("Check it on a card:", "指定显卡来确认："),
    "next_fixed": ("With fix 1:", "采用办法 1："),
    "next_edit": ("Paste a fix in, then check it:", "采用其中一个办法后再次确认："),
    "next_size": ("Find a card that fits:", "查找放得下的显卡："),
    "next_most": ("Find the largest batch:", "查找最大的批大小："),
    "next_run": ("Start it, guarded against surprises:", "开始训练，并防止意外的显存不足："),
    # Bad input
    "nothing": (
        "Give a command after --, a framework's YAML file, or --model NAME. For example: oomcast plan --gpu 4090 -- python train.py",
        "请在 -- 之后给出命令，或给出框架的 YAML 文件，或使用 --model NAME。例如：oomcast plan --gpu 4090 -- python train.py",
    ),
    "both": ("Give either a command or --model, not both.", "命令和 --model 只能二选一。"),
    "needs_model": (
        "{option} goes with --model. To change a setting of your own command, use --set, as in --set batch_size=2.",
        "{option} 只能与 --model 一起使用。要修改你自己命令的设置，请用 --set，例如 --set batch_size=2。",
    ),
    "card_nearest": (
        "No card is called {name!r}. Did you mean {nearest}? `oomcast gpus` lists them all.",
        "没有名为 {name!r} 的显卡。你是不是想写 {nearest}？可用 `oomcast gpus` 查看全部。",
    ),
    "card_unknown": (
        "No card is called {name!r}. `oomcast gpus` lists them, and a size such as 24GB works too.",
        "没有名为 {name!r} 的显卡。可用 `oomcast gpus` 查看全部，也可以直接写容量，如 24GB。",
    ),
    "limit_over": (
        "--memory-limit is {limit:size}, but {card} has only {capacity:size}.",
        "--memory-limit 为 {limit:size}，但 {card} 只有 {capacity:size}。",
    ),
    "set_form": (
        "--set takes KEY=VALUE, such as batch_size=2, not {pair!r}.",
        "--set 的格式是 KEY=VALUE，例如 batch_size=2，而不是 {pair!r}。",
    ),
    "set_choice": (
        "{key} cannot be {value!r}. Choose from {known}.",
        "{key} 不能是 {value!r}。可选值：{known}。",
    ),
    "set_number": (
        "{key} takes a whole number from 1 to {most:,}, not {value!r}.",
        "{key} 应是 1 到 {most:,} 之间的整数，而不是 {value!r}。",
    ),
    "set_no_effect": (
        "--set {key}={value} did not take effect: the job has no such setting within oomcast's reach, or undid it. Make the change in the script itself.",
        "--set {key}={value} 没有生效：oomcast 无法从外部修改该任务的这项设置，或者任务又把它改了回去。请直接修改脚本。",
    ),
    "set_unknown": (
        "--set {key} did not take effect: this job's TrainingArguments has no such field. Did you mean {nearest}?",
        "--set {key} 没有生效：该任务的 TrainingArguments 没有这个字段。你是不是想写 {nearest}？",
    ),
    "config_large": (
        "{path} is larger than {limit:size}, which is too large for a training config.",
        "{path} 超过了 {limit:size}，不像是训练配置文件。",
    ),
    "config_broken": (
        "{path} is not valid YAML in UTF-8 or UTF-16: {reason}",
        "{path} 不是有效的 YAML（需为 UTF-8 或 UTF-16 编码）：{reason}",
    ),
    "config_accelerate": (
        "{path} configures accelerate, and names no job. Give the whole command: oomcast plan -- accelerate launch --config_file {path} train.py",
        "{path} 是 accelerate 的配置，其中没有训练任务。请给出完整命令：oomcast plan -- accelerate launch --config_file {path} train.py",
    ),
    "config_foreign": (
        "{path} is not a training config of {known}. Give the command that you train with: oomcast plan -- python train.py {path}",
        "{path} 不是 {known} 的训练配置。请给出你训练时使用的命令：oomcast plan -- python train.py {path}",
    ),
    "config_handbook": (
        "{path} is a recipe of the alignment handbook, which runs through its own scripts. Give that command: oomcast plan -- accelerate launch scripts/sft.py --config {path}",
        "{path} 是 alignment-handbook 的配方，需要通过它自己的脚本运行。请给出那条命令：oomcast plan -- accelerate launch scripts/sft.py --config {path}",
    ),
    "not_installed": (
        "{path} is a config for {framework}, whose command is not on PATH. Activate its environment, or install it: {install}",
        "{path} 是 {framework} 的配置，但在 PATH 中找不到它的命令。请激活它所在的环境，或安装它：{install}",
    ),
    "quantize_alone": (
        "Quantized weights cannot be trained. Add --lora RANK.",
        "量化后的权重无法直接训练。请加上 --lora RANK。",
    ),
    "offload_alone": (
        "--offload is DeepSpeed's: use it with --parallel zero1, zero2 or zero3.",
        "--offload 是 DeepSpeed 的功能，请与 --parallel zero1、zero2 或 zero3 一起使用。",
    ),
    "no_config": ("{path} has no config.json.", "{path} 中没有 config.json。"),
    "no_folder": ("There is no folder {path}.", "目录 {path} 不存在。"),
    "model_nearest": (
        "No bundled model is called {name!r}. Did you mean {nearest}? Any other needs its full Hub name, or a folder.",
        "没有名为 {name!r} 的内置模型。你是不是想写 {nearest}？其他模型请给出完整的 Hub 名称或目录。",
    ),
    "no_recipes": (
        "--model needs torch, transformers and peft: pip install 'oomcast[recipes]'",
        "--model 需要 torch、transformers 和 peft：pip install 'oomcast[recipes]'",
    ),
}
