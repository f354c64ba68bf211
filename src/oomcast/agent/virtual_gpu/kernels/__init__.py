"""What CUDA's kernels allocate beyond their results, and which kernel PyTorch picks."""
