MESSAGES = {
    "few_cards": (
        "The command starts {ranks} ranks, and --gpu gives too few cards for them ({gpus}). Make the two agree.",
        "命令会启动 {ranks} 个 rank，而 --gpu 只给了 {gpus} 张卡，不够用。请让两者一致。",
    ),
    "spare_cards": (
        "--gpu gives {gpus} cards, but the command's launcher asks for a world of {ranks}. That is what was forecast.",
        "--gpu 给了 {gpus} 张卡，但命令中的启动器只启动 {ranks} 个 rank，预测以后者为准。",
    ),
}
