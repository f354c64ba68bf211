MESSAGES = {
    "launch.windows": (
        "oomcast cannot start a job on Windows itself. Run it inside WSL. `oomcast explain` works here.",
        "oomcast 无法直接在 Windows 上启动任务，请在 WSL 中运行。`oomcast explain` 可以在这里使用。",
    ),
    "launch.empty": (
        "There is no command to run. Put it after `--`, as in `-- python train.py`.",
        "没有要运行的命令。请把它写在 `--` 之后，例如 `-- python train.py`。",
    ),
    "launch.no_folder": ("The folder {path} does not exist.", "目录 {path} 不存在。"),
    "launch.not_found": (
        "The command `{program}` was not found. Activate the environment that you train in, or give the program's full path.",
        "找不到命令 `{program}`。请先激活训练所用的环境，或写出程序的完整路径。",
    ),
    "launch.not_executable": (
        "{program} is a file, and not a command that can be run. Try: {command}",
        "{program} 是文件，不能直接作为命令运行。请改用：{command}",
    ),
    "launch.assignment": (
        "`{word}` sets a variable, and is not a command. Put it in front of `oomcast`.",
        "`{word}` 是在设置环境变量，不是命令。请把它写在 `oomcast` 前面。",
    ),
    "launch.quoted": (
        "The command `{program}` was not found. Give it without quotes, or after `bash -c`.",
        "找不到命令 `{program}`。请去掉引号，或在前面加上 `bash -c`。",
    ),
    "launch.elsewhere": (
        "`{program}` would start real work outside oomcast's write barrier, so a dry run does not call it. Give oomcast the command that it would run.",
        "`{program}` 会在 oomcast 的写保护之外启动真正的任务，因此试运行不会调用它。请把它要执行的命令直接交给 oomcast。",
    ),
    "launch.cannot_start": (
        "Cannot start `{program}`: {reason}.",
        "无法启动 `{program}`：{reason}。",
    ),
    "launch.cannot_keep": (
        "Cannot write the capture to {path}: {reason}.",
        "无法把记录写入 {path}：{reason}。",
    ),
    "launch.isolated": (
        "oomcast enters the job through PYTHONPATH, which `python {flag}` shuts out. Remove {flag}.",
        "oomcast 通过 PYTHONPATH 进入任务，而 `python {flag}` 会屏蔽它。请去掉 {flag}。",
    ),
    "launch.no_agent": (
        "oomcast was not loaded into the job. The command must start Python on this machine, without -I, -E or -S, and keep PYTHONPATH: write `PYTHONPATH=$PYTHONPATH:DIR` in place of `PYTHONPATH=DIR`.",
        "oomcast 未能加载到任务中。命令必须在本机启动 Python，不带 -I、-E 或 -S，并保留 PYTHONPATH：请把 `PYTHONPATH=DIR` 改成 `PYTHONPATH=$PYTHONPATH:DIR`。",
    ),
    "launch.old": (
        "The job runs on Python {version}, and oomcast needs 3.10 or newer inside it. `oomcast plan --model NAME` and `oomcast explain` work without that.",
        "任务使用的是 Python {version}，而 oomcast 需要 3.10 或更高版本才能进入任务。`oomcast plan --model NAME` 和 `oomcast explain` 不受此限制。",
    ),
    "launch.redirection": (
        "The shell could not open {path}. If that is a `>`, the dry run's write barrier refused it, and your script is not at fault: use `| tee FILE`, or give oomcast the training command itself.",
        "shell 无法打开 {path}。如果这是 `>` 重定向，那是被试运行的写保护拦下了，并非脚本有错：请改用 `| tee FILE`，或直接把训练命令交给 oomcast。",
    ),
    "launch.follow_failed": (
        "oomcast could not follow the job's progress ({error}). The job goes on, but some of oomcast's messages may be missing. OOMCAST_DEBUG=error shows the traceback.",
        "oomcast 无法跟踪任务的进度（{error}）。任务会继续运行，但 oomcast 的部分提示可能缺失。设置 OOMCAST_DEBUG=error 可查看调用栈。",
    ),
    "launch.no_barrier": (
        "This machine's kernel cannot guard your files (no Landlock, no mount namespaces). Writes from Python and from rm, mv, cp and tee are diverted, but a shell's `>` and other programs can still change files.",
        "本机内核无法保护你的文件（不支持 Landlock 和挂载命名空间）。Python 以及 rm、mv、cp、tee 的写入会被转移，但 shell 的 `>` 和其他程序仍可能改动文件。",
    ),
    "launch.bad_barrier": (
        "OOMCAST_BARRIER is `{value}`. It can be: {choices}.",
        "OOMCAST_BARRIER 的值是 `{value}`，可选值为：{choices}。",
    ),
    "launch.warden_failed": (
        "oomcast could not run the job behind its write barrier. This is not a fault in your script.\n{output}",
        "oomcast 未能在写保护下运行任务，这不是你的脚本的问题。\n{output}",
    ),
}
