"""Messages of the line that shows how far a forecast has got, and the time left."""

MESSAGES = {
    "progress.importing": ("importing and reading data", "导入库、读取数据"),
    "progress.loading": ("loading the model", "加载模型"),
    "progress.executing": ("executing steps", "执行训练步"),
    "progress.replaying": ("replaying steps", "重放训练步"),
    "progress.finishing": ("finishing", "收尾"),
    "progress.left": ("{doing}, about {seconds} s left", "{doing}，约剩 {seconds} 秒"),
    "progress.budget_left": (
        "{doing}, {seconds} s of budget left",
        "{doing}，时间预算还剩 {seconds} 秒",
    ),
}
