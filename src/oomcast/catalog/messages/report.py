MESSAGES = {
    "report.no_timeline": (
        "This capture has no step's timeline, so there is nothing to export. A forecast that reaches its end records one: `oomcast plan --capture FILE`.",
        "这个记录文件中没有任何一步的时间线，无法导出。完整结束的预测会记录它：`oomcast plan --capture FILE`。",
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
