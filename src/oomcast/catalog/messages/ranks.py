MESSAGES = {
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
