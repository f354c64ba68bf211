"""What the virtual GPU had to assume or guess."""

MESSAGES = {
    "virtual.branch": (
        "The model reads a computed value here and may choose what to run by it. A dry run has no such values.",
        "模型在此读取了一个计算出的数值，并可能据此决定执行什么。预演中没有这类数值。",
    ),
    "virtual.read": (
        "The script reads a computed value here, and was given a placeholder.",
        "脚本在此读取了一个计算出的数值，得到的是占位值。",
    ),
    "virtual.largest": (
        "A tensor's size depends on computed values here; the largest possible size was taken.",
        "此处张量的大小取决于计算出的数值；已按最大可能的大小计算。",
    ),
    "virtual.routing": (
        "Tokens are routed evenly among {experts} experts. Uneven routing saves the same activations in all, but one expert's passing tensors can be up to {most} times as large.",
        "假定词元均匀分配给 {experts} 个专家。分配不均时保存的激活总量不变，但单个专家的临时张量最多可达 {most} 倍。",
    ),
    "virtual.compile": (
        "torch.compile was forecast as eager code. Compiled code usually needs less; CUDA graphs need more.",
        "torch.compile 按即时执行预测。编译后的代码通常占用更少；CUDA 图则占用更多。",
    ),
    "virtual.hub_kernels": (
        "Kernels from the Hub were forecast as the plain PyTorch layers that they replace, which usually need more.",
        "来自 Hub 的算子按其替代的普通 PyTorch 层预测，后者通常占用更多显存。",
    ),
    "virtual.no_triton": (
        "Triton is not installed here, so TRL took its plain PyTorch loss. A GPU machine takes the Triton one: `pip install triton` to forecast that.",
        "此环境未安装 Triton，TRL 因此改用普通的 PyTorch 损失。GPU 机器上会使用 Triton 版本：运行 `pip install triton` 后即可按其预测。",
    ),
    "virtual.bundled": (
        "The config of {model} could not be fetched, so its bundled dimensions were used.",
        "无法获取 {model} 的配置，已改用内置的模型尺寸。",
    ),
    "virtual.paged": (
        "A paged optimizer's state is not counted: it lives outside PyTorch's allocator, and moves to the host when the card is full.",
        "未计入分页优化器的状态：它位于 PyTorch 分配器之外，显存不足时会移到内存。",
    ),
    "virtual.outliers": (
        "8-bit layers were taken to meet no outlier columns. Each real one keeps two more bytes a token.",
        "假定 8 位层没有离群列。实际每出现一列，每个词元多占两个字节。",
    ),
    "virtual.packed": (
        "{method} layers keep packed weights and unpack one at a time. This was not checked on a real GPU.",
        "{method} 层保存打包的权重，每次只解包一层。此模型未在真实 GPU 上核对。",
    ),
    "virtual.quantized": (
        "The checkpoint is quantized with {method}, which the virtual GPU does not model.",
        "检查点使用 {method} 量化，虚拟 GPU 尚未模拟这种方法。",
    ),
    "virtual.flash": (
        "flash-attn was stood in for: the machine that trains needs it installed.",
        "已用替身代替 flash-attn：实际训练的机器需要安装它。",
    ),
    "virtual.convolution": (
        "cuDNN's workspace for convolutions is not counted. cuDNN takes a smaller one when memory is short.",
        "未计入 cuDNN 卷积的工作区。显存紧张时 cuDNN 会改用更小的工作区。",
    ),
    "allocator.invalid": (
        "PyTorch would refuse the allocator option `{option}` in PYTORCH_CUDA_ALLOC_CONF. Options look like `expandable_segments:True` or `max_split_size_mb:128`.",
        "PyTorch 不接受 PYTORCH_CUDA_ALLOC_CONF 中的分配器选项 `{option}`。正确写法如 `expandable_segments:True` 或 `max_split_size_mb:128`。",
    ),
    "ranks.few_cards": (
        "The command starts {ranks} ranks, and --gpu gives too few cards for them ({gpus}). Make the two agree.",
        "命令会启动 {ranks} 个 rank，而 --gpu 只给了 {gpus} 张卡，不够用。请让两者一致。",
    ),
    "ranks.spare_cards": (
        "--gpu gives {gpus} cards, but the command's launcher asks for a world of {ranks}. That is what was forecast.",
        "--gpu 给了 {gpus} 张卡，但命令中的启动器只启动 {ranks} 个 rank，预测以后者为准。",
    ),
    "ranks.deepspeed_operator": (
        "The job uses DeepSpeed's compiled `{name}` operator, which the virtual GPU cannot run. ZeRO 1 to 3 and offload to the CPU can be forecast; NVMe offload and ZeRO++ quantization cannot.",
        "任务用到了 DeepSpeed 的编译算子 `{name}`，虚拟 GPU 无法运行它。ZeRO 1 至 3 以及卸载到 CPU 都可以预测，NVMe 卸载和 ZeRO++ 量化不行。",
    ),
    "ranks.unlike": (
        "The ranks send tensors to one another, as the stages of a pipeline do. Only rank 0 was run, and the others may hold different parts of the model.",
        "各 rank 之间像流水线并行那样互相发送张量。oomcast 只运行了 rank 0，其他 rank 持有的模型部分可能不同。",
    ),
}
