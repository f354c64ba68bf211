"""This package is Python's half of the write barrier, which keeps a dry run from changing anything.

The kernel's half, in `frontend/launch/sandbox`, is what protects the user's files, from any
program. Where it can, it covers folders with an overlay, and writes there simply work. Everywhere
else it can only refuse a write, and the job would crash at its first checkpoint. So this half
redirects those writes to a scratch folder, and the job reads them back as if they had worked. If
the kernel offers no barrier at all, this half is the only protection, and the user is warned.

- redirect.py: reads which folders the kernel's half has covered, and installs the next four.
- copy_on_write.py: the job's view of the files, in which its own changes hide the real ones.
- standard_library.py: sends `open` and `os` through that view.
- native_libraries.py: does the same for libraries that open files from C, C++ or Rust.
- arrow_files.py: and for pyarrow's datasets, which write and delete whole folders.
- shell.py: `rm`, `mv`, `cp` and others, for shell scripts on a machine with no overlay.
- frame_modules.py: spares `inspect` a search that is slow through that view.
- sparse_files.py: saves fake tensors without taking disk space.
- uploads.py: turns off uploads to the Hub and to experiment trackers.
- launchers.py: makes torchrun, accelerate and deepspeed start only rank 0, on this machine.
"""

from __future__ import annotations

from oomcast.agent.sandbox import frame_modules, launchers, redirect, sparse_files, uploads
from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request


def install(request: Request, writer: Writer) -> None:
    """Set up the dry run. Every Python process of the job calls this before its first line."""
    redirect.install(request.scratch)
    frame_modules.install()
    uploads.turn_off()
    if request.gpu_spec and not request.compute:  # Real arithmetic needs real files and every rank.
        sparse_files.install()
        launchers.install(request.gpus, writer)
