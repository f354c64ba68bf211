"""Messages about the command line itself: bad options, and files that cannot be read or written.

The short commands are here too: `oomcast env`, `oomcast gpus` and `oomcast report`.
"""

MESSAGES = {
    "cli.bug": (
        "this is a bug in oomcast, not in your job. Please report it with the traceback above and the output of `oomcast env`.",
        "这是 oomcast 自身的错误，与你的任务无关。请附上以上调用栈和 `oomcast env` 的输出向我们反馈。",
    ),
    "cli.language": (
        "Unknown language {value!r}. Choose from {known}.",
        "不支持语言 {value!r}，可选：{known}。",
    ),
    "cli.size": (
        "{value!r} is not a size. Write it like 24GiB or 500MiB, or as a number of bytes.",
        "{value!r} 不是有效的大小。请写成 24GiB、500MiB 或字节数。",
    ),
    "cli.size_tiny": (
        "{value!r} is less than 1 MiB. A number with no unit means bytes; write it like 24GiB.",
        "{value!r} 不足 1 MiB。不带单位的数字表示字节数，请写成 24GiB 这样的形式。",
    ),
    "cli.unwritable": ("Cannot write {path}: {reason}.", "无法写入 {path}：{reason}。"),
    "cli.is_folder": ("it is a folder", "这是一个目录"),
    "cli.no_folder": ("the folder {folder} does not exist", "目录 {folder} 不存在"),
    "cli.no_permission": ("permission denied", "没有写入权限"),
    "cli.output_is_input": (
        "{path} is also an input, and would be overwritten. Choose another name for the output.",
        "{path} 同时也是输入文件，写入会将其覆盖。请为输出换一个文件名。",
    ),
    "cli.output_twice": ("Two outputs would both go to {path}.", "有两个输出都要写到 {path}。"),
    "capture.unreadable": ("Cannot read {path}: {reason}.", "无法读取 {path}：{reason}。"),
    "capture.foreign": (
        "{path} is not an oomcast capture file. To record one, use `oomcast plan --capture FILE` or `oomcast run`.",
        "{path} 不是 oomcast 的记录文件。可用 `oomcast plan --capture FILE` 或 `oomcast run` 生成。",
    ),
    "capture.newer": (
        "{path} has format version {version}, but this oomcast reads only up to version {known}. Upgrade oomcast.",
        "{path} 的格式版本是 {version}，当前的 oomcast 最高只能读取版本 {known}。请升级 oomcast。",
    ),
    "env.oomcast": ("oomcast: {value}", "oomcast：{value}"),
    "env.python": ("Python: {value}", "Python：{value}"),
    "env.python_on_path": ("`python` on PATH: {value}", "PATH 中的 `python`：{value}"),
    "env.system": ("System: {value}", "系统：{value}"),
    "env.ram": ("RAM: {value}", "内存：{value}"),
    "env.gpus": ("GPUs: {value}", "显卡：{value}"),
    "env.packages": ("Packages: {value}", "软件包：{value}"),
    "env.compiled_allocator": ("Compiled allocator: {value}", "分配器已编译：{value}"),
    "env.kernel_barrier": ("Write barrier in the kernel: {value}", "内核级写保护：{value}"),
    "env.variables": ("Environment variables: {value}", "环境变量：{value}"),
    "env.yes": ("yes", "是"),
    "env.no": ("no", "否"),
    "env.none": ("none", "无"),
    "gpus.option": ("--gpu", "--gpu"),
    "gpus.capacity": ("PyTorch sees", "PyTorch 可见"),
    "gpus.overhead": ("Overhead", "额外开销"),
    "gpus.rank_overhead": ("With NCCL", "含 NCCL"),
    "gpus.capability": ("Capability", "计算能力"),
    "gpus.figures": ("Capacity is", "容量来源"),
    "gpus.seen": ("from real logs", "真实日志"),
    "gpus.not_measured": ("not measured", "未实测"),
    "gpus.footer": (
        "Overhead is an estimate of the memory that a process uses outside PyTorch's allocator. For several GPUs, put the count in front (4x4090). --gpu also takes a memory size (24GB, 4090-48GB).",
        "额外开销是进程在 PyTorch 分配器之外占用显存的估计值。多卡时把卡数写在前面（4x4090）。--gpu 也可以直接写显存容量（24GB、4090-48GB）。",
    ),
    "report.no_timeline": (
        "This capture holds no timeline of a step, so there is nothing to export. To record one, let `oomcast plan --capture FILE` run to its end.",
        "这个记录文件中没有任何一步的时间线，无法导出。让 `oomcast plan --capture FILE` 完整运行一次即可记录。",
    ),
    "report.damaged": (
        "{count:,} line(s) of the capture could not be read, so this report may be partial.",
        "记录文件中有 {count:,} 行无法读取，这份报告可能不完整。",
    ),
    "report.wrote": ("Wrote {path}.", "已写入 {path}。"),
    "report.unfinished": (
        "The capture stops after {steps:,} step(s): it was cut off, or the job is still running.",
        "记录在 {steps:,} 步之后中断：文件不完整，或者任务仍在运行。",
    ),
    "report.try_html": (
        "Add `--html report.html` for the charts.",
        "加上 `--html report.html` 可以查看图表。",
    ),
}
