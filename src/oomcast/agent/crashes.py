"""Records the exception that ends a job, and whether the fault is the script's or ours."""

from __future__ import annotations

import contextlib
import dis
import os
import re
import sys
import traceback
from types import TracebackType
from typing import Any

import oomcast
from oomcast.agent.patching import MissingTargetError
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Crash

_PACKAGE = os.path.dirname(oomcast.__file__) + os.sep
# What only a machine with no GPU would say.
_NO_GPU = re.compile(
    r"not compiled with CUDA|not linked with support for cuda|no NVIDIA driver|libcuda|"
    r"'(?:CUDA|Meta)' backend|[Mm]eta (?:kernel|tensors)|fake impl|torch\._C' has no attribute|"
    r"dummy base class|SparseTensorImpl|"
    r"storage that is not resizable|without ATen_cuda|ATen_cuda library"
)
# In our code, these pass the job's own call on, or refuse it as CUDA would.
_ON_BEHALF = ("CALL_FUNCTION_EX", "RAISE_VARARGS", "RERAISE")


def install(writer: Writer, hide_frames: bool) -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if not isinstance(error, KeyboardInterrupt):
            with contextlib.suppress(Exception):
                writer.write(describe(error, hide_frames))
        previous(kind, error, trace)

    sys.excepthook = hook


def describe(error: BaseException, virtual: bool = True) -> Crash:
    ours = virtual and _is_ours(error)
    report = traceback.TracebackException.from_exception(error)
    if not ours and not os.environ.get("OOMCAST_DEBUG"):
        report.stack[:] = [frame for frame in report.stack if not _is_plumbing(frame.filename)]
    return Crash(type(error).__name__, str(error), "".join(report.format()), ours)


def _is_plumbing(file: str) -> bool:
    return file.startswith(_PACKAGE) and not file.startswith(_PACKAGE + "recipes")


def _is_ours(error: BaseException) -> bool:
    if isinstance(error, MissingTargetError) or _NO_GPU.search(str(error)):
        return True
    if error.__cause__ is not None:
        return _is_ours(error.__cause__)
    last: TracebackType | None = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not _is_plumbing(last.tb_frame.f_code.co_filename):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] not in _ON_BEHALF
