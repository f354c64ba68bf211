"""Messages that say why a job's command could not be started, or its files not protected."""

MESSAGES = {
    "launch.windows": (
        "oomcast cannot start a job on native Windows. Run it inside WSL. `oomcast explain` does work on Windows.",
        "oomcast 无法直接在 Windows 上启动任务，请在 WSL 中运行。`oomcast explain` 可以在 Windows 上使用。",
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
        "`{program}` would start real work where oomcast cannot stop it from changing files, so a dry run does not call it. Give oomcast the command that it would run.",
        "`{program}` 会启动真正的任务，而 oomcast 无法阻止该任务改动文件，因此试运行不会调用它。请把它要执行的命令直接交给 oomcast。",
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
        "oomcast loads itself into the job through PYTHONPATH, which does not work with `python {flag}`. Remove {flag}.",
        "oomcast 通过 PYTHONPATH 加载到任务中，而 `python {flag}` 会使这种方式失效。请去掉 {flag}。",
    ),
    "launch.no_agent": (
        "oomcast was not loaded into the job. The command must start Python on this machine, without -I, -E or -S, and keep PYTHONPATH: write `PYTHONPATH=$PYTHONPATH:DIR` in place of `PYTHONPATH=DIR`.",
        "oomcast 未能加载到任务中。命令必须在本机启动 Python，不带 -I、-E 或 -S，并保留 PYTHONPATH：请把 `PYTHONPATH=DIR` 改成 `PYTHONPATH=$PYTHONPATH:DIR`。",
    ),
    "launch.old": (
        "The job runs on Python {version}, but oomcast needs the job to run on 3.10 or newer. `oomcast plan --model NAME` and `oomcast explain` do not have this limit.",
        "任务使用的是 Python {version}，而 oomcast 要求任务使用 3.10 或更高版本。`oomcast plan --model NAME` 和 `oomcast explain` 不受此限制。",
    ),
    "launch.redirection": (
        "The shell could not open {path}. If the command redirects output there with `>`, your script is not at fault: a dry run may not write files. Use `| tee FILE`, or give oomcast the training command itself.",
        "shell 无法打开 {path}。如果命令用 `>` 把输出重定向到这里，那并非脚本有错，而是试运行不允许写文件。请改用 `| tee FILE`，或直接把训练命令交给 oomcast。",
    ),
    "launch.follow_failed": (
        "oomcast could not follow the job's progress ({error}). The job goes on, but some of oomcast's messages may be missing. OOMCAST_DEBUG=error shows the traceback.",
        "oomcast 无法跟踪任务的进度（{error}）。任务会继续运行，但 oomcast 的部分提示可能缺失。设置 OOMCAST_DEBUG=error 可查看调用栈。",
    ),
    "launch.no_barrier": (
        "This machine's kernel cannot protect your files during the dry run (no Landlock, no mount namespaces). Writes from Python and from rm, mv, cp and tee go to a temporary folder, but a shell's `>`, other programs and compiled libraries that oomcast does not know can still change your files.",
        "本机内核无法在试运行期间保护你的文件（不支持 Landlock 和挂载命名空间）。Python 以及 rm、mv、cp、tee 的写入会转到临时目录，但 shell 的 `>`、其他程序以及 oomcast 不认识的编译库仍可能改动你的文件。",
    ),
    "launch.bad_barrier": (
        "OOMCAST_BARRIER cannot be `{value}`. Choose from {choices}.",
        "OOMCAST_BARRIER 不能是 `{value}`。可选值：{choices}。",
    ),
    "launch.warden_failed": (
        "oomcast could not run the job behind its write barrier, which protects your files in a dry run. This is not a fault in your script.\n{output}",
        "oomcast 未能在写保护（用于在试运行时保护你的文件）下运行任务，这不是你的脚本的问题。\n{output}",
    ),
}
