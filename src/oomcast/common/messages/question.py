"""Messages that say what is wrong with the options or the config file given to `oomcast plan`."""

MESSAGES = {
    "question.nothing": (
        "Give a command after --, a framework's YAML file, or --model NAME. For example: oomcast plan --gpu 4090 -- python train.py",
        "请在 -- 之后给出命令，或给出框架的 YAML 文件，或使用 --model NAME。例如：oomcast plan --gpu 4090 -- python train.py",
    ),
    "question.both": ("Give either a command or --model, not both.", "命令和 --model 只能二选一。"),
    "question.needs_model": (
        "{option} works only with --model. To change a setting of your own command, use --set, as in --set batch_size=2.",
        "{option} 只能与 --model 一起使用。要修改你自己命令的设置，请用 --set，例如 --set batch_size=2。",
    ),
    "question.card_nearest": (
        "No GPU is called {name!r}. Did you mean {nearest}? `oomcast gpus` lists them all.",
        "没有名为 {name!r} 的显卡。你是不是想写 {nearest}？可用 `oomcast gpus` 查看全部。",
    ),
    "question.card_not_cuda": (
        "{name!r} is an Ascend NPU. oomcast models only CUDA's and ROCm's allocator, so it cannot forecast one. `oomcast explain` does read its logs.",
        "{name!r} 是昇腾 NPU。oomcast 只模拟 CUDA 和 ROCm 的显存分配器，无法对它做预测；`oomcast explain` 可以分析它的日志。",
    ),
    "question.card_unknown": (
        "No GPU is called {name!r}. `oomcast gpus` lists them, and a size such as 24GB works too.",
        "没有名为 {name!r} 的显卡。可用 `oomcast gpus` 查看全部，也可以直接写容量，如 24GB。",
    ),
    "question.limit_over": (
        "--memory-limit is {limit:size}, but {card} has only {capacity:size}.",
        "--memory-limit 为 {limit:size}，但 {card} 只有 {capacity:size}。",
    ),
    "question.set_form": (
        "--set takes KEY=VALUE, such as batch_size=2, not {pair!r}.",
        "--set 的格式是 KEY=VALUE，例如 batch_size=2，而不是 {pair!r}。",
    ),
    "question.set_choice": (
        "{key} cannot be {value!r}. Choose from {known}.",
        "{key} 不能是 {value!r}。可选值：{known}。",
    ),
    "question.unsupported": (
        "{framework} is not supported yet, so this job was not forecast, and no cluster or server was started. `plan` forecasts online RL in TRL, ms-swift and Unsloth, and `vllm serve`. If the job has failed, `oomcast explain` can read its log.",
        "暂不支持 {framework}，因此没有预测此任务，也没有启动任何集群或服务。`plan` 可以预测 TRL、ms-swift 和 Unsloth 的在线强化学习，以及 `vllm serve`。如果任务已经失败，可以用 `oomcast explain` 分析它的日志。",
    ),
    "question.set_share": (
        "{key} takes a share above 0 and up to 1, such as 0.4, and not {value}.",
        "{key} 应为大于 0、不超过 1 的比例（如 0.4），不能是 {value}。",
    ),
    "question.set_number": (
        "{key} takes a whole number from 1 to {most:,}, not {value!r}.",
        "{key} 应是 1 到 {most:,} 之间的整数，而不是 {value!r}。",
    ),
    "question.set_no_effect": (
        "--set {key}={value} did not take effect: oomcast cannot change this setting from outside the job, or the job changed it back. Make the change in the script itself.",
        "--set {key}={value} 没有生效：oomcast 无法从外部修改该任务的这项设置，或者任务又把它改了回去。请直接修改脚本。",
    ),
    "question.set_unknown": (
        "--set {key} did not take effect: this job's TrainingArguments has no such field. Did you mean {nearest}?",
        "--set {key} 没有生效：该任务的 TrainingArguments 没有这个字段。你是不是想写 {nearest}？",
    ),
    "question.config_large": (
        "{path} is larger than {limit:size}, which is too large for a training config.",
        "{path} 超过了 {limit:size}，不像是训练配置文件。",
    ),
    "question.config_broken": (
        "{path} is not valid YAML in UTF-8 or UTF-16: {reason}",
        "{path} 不是有效的 YAML（需为 UTF-8 或 UTF-16 编码）：{reason}",
    ),
    "question.config_accelerate": (
        "{path} is a config for accelerate, and names no training script. Give the whole command: oomcast plan -- accelerate launch --config_file {path} train.py",
        "{path} 是 accelerate 的配置，其中没有指定训练脚本。请给出完整命令：oomcast plan -- accelerate launch --config_file {path} train.py",
    ),
    "question.config_foreign": (
        "{path} is not a training config of {known}. Give the command that you train with: oomcast plan -- python train.py {path}",
        "{path} 不是 {known} 的训练配置。请给出你训练时使用的命令：oomcast plan -- python train.py {path}",
    ),
    "question.config_handbook": (
        "{path} is a recipe of the alignment handbook, which runs through its own scripts. Give that command: oomcast plan -- accelerate launch scripts/sft.py --config {path}",
        "{path} 是 alignment-handbook 的训练配置，需要通过它自己的脚本运行。请给出那条命令：oomcast plan -- accelerate launch scripts/sft.py --config {path}",
    ),
    "question.not_installed": (
        "{path} is a config for {framework}, whose command is not on PATH. Activate its environment, or install it: {install}",
        "{path} 是 {framework} 的配置，但在 PATH 中找不到它的命令。请激活它所在的环境，或安装它：{install}",
    ),
    "question.quantize_alone": (
        "Quantized weights cannot be trained. Add --lora RANK.",
        "量化后的权重无法直接训练。请加上 --lora RANK。",
    ),
    "question.offload_alone": (
        "--offload needs DeepSpeed: use it with --parallel zero1, zero2 or zero3.",
        "--offload 是 DeepSpeed 的功能，请与 --parallel zero1、zero2 或 zero3 一起使用。",
    ),
    "question.no_config": ("{path} has no config.json.", "{path} 中没有 config.json。"),
    "question.no_folder": ("There is no folder {path}.", "目录 {path} 不存在。"),
    "question.model_nearest": (
        "No bundled model is called {name!r}. Did you mean {nearest}? For any other model, give its full Hub name or its folder.",
        "没有名为 {name!r} 的内置模型。你是不是想写 {nearest}？其他模型请给出完整的 Hub 名称或目录。",
    ),
    "question.no_recipes": (
        "--model needs torch, transformers and peft: pip install 'oomcast[recipes]'",
        "--model 需要 torch、transformers 和 peft：pip install 'oomcast[recipes]'",
    ),
}
