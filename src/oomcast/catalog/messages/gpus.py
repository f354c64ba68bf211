MESSAGES = {
    "gpus.option": ("--gpu", "--gpu"),
    "gpus.capacity": ("PyTorch sees", "PyTorch 可见"),
    "gpus.overhead": ("Overhead", "额外开销"),
    "gpus.rank_overhead": ("With NCCL", "含 NCCL"),
    "gpus.capability": ("Capability", "算力"),
    "gpus.figures": ("Capacity is", "容量来源"),
    "gpus.seen": ("from real logs", "真实日志"),
    "gpus.not_measured": ("not measured", "未实测"),
    "gpus.footer": (
        "Overhead is an estimate of what a process holds outside PyTorch's allocator. A count goes in front (4x4090). A size works too (24GB, 4090-48GB).",
        "额外开销是进程在 PyTorch 分配器之外占用显存的估计值。卡数写在前面（4x4090），也可以直接写容量（24GB、4090-48GB）。",
    ),
}
