"""Records the exception that ends a job, and whether the fault is the script's or ours."""

from __future__ import annotations

import atexit
import dis
import os
import re
import sys
import traceback
from types import TracebackType

from oomcast.agent import frames
from oomcast.agent.patching import MissingTargetError
from oomcast.common import debug
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Crash
from oomcast.common.errors import OomcastError
from oomcast.common.messages.text import Text, text

# Errors that a machine with a real GPU would not raise, and so are limits of the virtual one.
_NO_GPU = re.compile(
    r"not compiled with CUDA|not linked with support for cuda|no NVIDIA driver|libcuda|"
    r"'(?:CUDA|Meta)' backend|[Mm]eta (?:kernel|tensors)|fake impl|torch\._C' has no attribute|"
    r"dummy base class|SparseTensorImpl|virtual GPU|"
    r"storage that is not resizable|without ATen_cuda|ATen_cuda library"
)
# When our code fails at one of these bytecodes, it was passing on the job's own call, or was
# refusing that call as CUDA would. The fault is then the job's.
_ON_BEHALF = ("CALL_FUNCTION_EX", "RAISE_VARARGS", "RERAISE")
_FRAME = re.compile(r'^  File "(.+)", line (\d+)', re.MULTILINE)
_NO_FILE = re.compile(r"^<|\.pyx$")  # code from `exec`, or from Cython
_REFUSED_WRITE = re.compile(r"Permission denied|Read-only file system")

# The lines, as "file:line", whose assertion, `raise` or division depends on an invented value.
placeholder_checks: set[str] = set()


def install(writer: Writer, virtual: bool) -> None:
    previous = sys.excepthook
    recorded = False

    def record(error: BaseException | None) -> None:
        nonlocal recorded
        if not (recorded or error is None or isinstance(error, KeyboardInterrupt)):
            recorded = True
            with debug.catching("recording the exception that ended the job"):
                writer.write(describe(error, virtual))

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        record(error)
        previous(kind, error, trace)

    sys.excepthook = hook
    # typer and rich replace the hook. Python still keeps the exception that nothing caught.
    atexit.register(lambda: record(getattr(sys, "last_value", None)))


def describe(error: BaseException, virtual: bool = True) -> Crash:
    """The record of a crash. Our own frames stay in its traceback only if the fault is ours."""
    ours = virtual and _is_ours(error)
    report = traceback.TracebackException.from_exception(error)
    if not ours and not debug.enabled("frames"):
        report.stack[:] = [frame for frame in report.stack if not _is_plumbing(frame.filename)]
    lines = _FRAME.sub(_in_its_cell, "".join(report.format()))
    crash = Crash(type(error).__name__, str(error), lines, ours, _site(error))
    if virtual and not ours:
        crash.doubt = _doubt(crash, error)
    return crash


def _is_plumbing(file: str) -> bool:
    return frames.is_ours(file) or file == "<frozen runpy>"


def _in_its_cell(frame: re.Match[str]) -> str:
    """Rewrite a traceback's frame that is in a notebook, so that it names the cell."""
    if frames.notebook is None or frame[1] != frames.notebook.file:
        return frame[0]
    return '  File "{}", cell {}, line {}'.format(frame[1], *frames.notebook.locate(int(frame[2])))


def _site(error: BaseException) -> str | None:
    """The innermost line of the user's own code in the traceback, or else of a library."""
    if isinstance(error, SyntaxError) and error.filename:
        return frames.site(error.filename, error.lineno)
    stack = frames.job_frames(error)
    # A loader's worker sends its traceback inside the message.
    stack += [traceback.FrameSummary(file, int(n), "") for file, n in _FRAME.findall(str(error))]
    stack = [
        f for f in stack if not (f.filename.startswith("<frozen") or frames.is_ours(f.filename))
    ]
    own = [frame for frame in stack if not frames.is_installed(frame.filename)]
    in_files = [frame for frame in own if not _NO_FILE.search(frame.filename)]
    return frames.failing_line(in_files or own or stack)


def _doubt(crash: Crash, error: BaseException) -> Text | None:
    """The reason why only a dry run might raise this exception, if there is one."""
    if crash.site in placeholder_checks:
        return text("plan.doubt_placeholder")
    last = frames.job_frames(error)[-1:]
    if "vllm" in sys.modules and any("vllm" in os.path.basename(f.filename) for f in last):
        return text("plan.doubt_vllm") if frames.is_installed(last[0].filename) else None
    return text("plan.doubt_barrier") if _REFUSED_WRITE.search(crash.message) else None


def _is_ours(error: BaseException) -> bool:
    if isinstance(error, (MissingTargetError, OomcastError)) or _NO_GPU.search(str(error)):
        return True
    if error.__cause__ is not None:
        return _is_ours(error.__cause__)
    last: TracebackType | None = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not frames.is_ours(last.tb_frame.f_code.co_filename):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] not in _ON_BEHALF
