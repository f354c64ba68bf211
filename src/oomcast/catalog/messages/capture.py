MESSAGES = {
    "capture.unreadable": ("Cannot read {path}: {reason}.", "无法读取 {path}：{reason}。"),
    "capture.foreign": (
        "{path} is not an oomcast capture. `oomcast plan --capture FILE` and `oomcast run` write one.",
        "{path} 不是 oomcast 的记录文件。可用 `oomcast plan --capture FILE` 或 `oomcast run` 生成。",
    ),
    "capture.newer": (
        "{path} has format version {version}, and this oomcast reads up to {known}. Upgrade oomcast.",
        "{path} 的格式版本是 {version}，当前的 oomcast 最高只能读取版本 {known}。请升级 oomcast。",
    ),
}
