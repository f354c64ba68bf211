MESSAGES = {
    "cli.bug": (
        "this is a fault in oomcast, not in your job. Please report it with the traceback above and the output of `oomcast env`.",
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
}
