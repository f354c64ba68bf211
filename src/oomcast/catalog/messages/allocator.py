MESSAGES = {
    "allocator.invalid": (
        "PyTorch would refuse the allocator option `{option}` in PYTORCH_CUDA_ALLOC_CONF. Options look like `expandable_segments:True` or `max_split_size_mb:128`.",
        "PyTorch 不接受 PYTORCH_CUDA_ALLOC_CONF 中的分配器选项 `{option}`。正确写法如 `expandable_segments:True` 或 `max_split_size_mb:128`。",
    ),
}
