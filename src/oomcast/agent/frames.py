"""Says whose code a stack frame runs, and which line of a stack to show to the user.

A file is judged by the folder that it was imported from, never by a word in its path: the user's
script may well lie in a folder called `oomcast` or `torch`. Nothing here imports torch.
"""

from __future__ import annotations

import bisect
import functools
import os
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

import oomcast

_MAX_LIBRARY_FRAMES = 12  # A script further up than this only started the library's loop.


def folder_of(package: ModuleType) -> str:
    """The folder of a package, ending in a separator, for use with `str.startswith`."""
    return os.path.dirname(package.__file__ or "") + os.sep


PACKAGE = folder_of(oomcast)
RECIPES = os.path.join(PACKAGE, "recipes", "")
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


class Notebook(NamedTuple):
    """A notebook that this process runs as one source, under the notebook's own file name."""

    file: str
    starts: list[tuple[int, int]]  # each code cell's first line in that source, and its number

    def locate(self, line: int) -> tuple[int, int]:
        """The number of the cell that holds a line of the source, and the line's number in it."""
        first, cell = self.starts[max(bisect.bisect(self.starts, (line + 1,)) - 1, 0)]
        return cell, line - first + 1


notebook: Notebook | None = None
copied_code: set[CodeType] = set()  # functions of a library, that the user's project has a copy of


def site(file: str, line: int | None) -> str:
    """Name a line for the user: "train.py:12", or "train.ipynb:cell 3:12" in a notebook."""
    if notebook and file == notebook.file and line:
        return "{}:cell {}:{}".format(file, *notebook.locate(line))
    return f"{file}:{line}"


def file_of(module: ModuleType | None) -> str | None:
    """The file that holds a module's code. A notebook's `__main__` does not say so itself."""
    if notebook and module is sys.modules["__main__"]:
        return notebook.file
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def is_users_module(module: ModuleType | None) -> bool:
    return is_users(file_of(module) or "<built in>")


def is_ours(file: str) -> bool:
    """Whether a file is part of oomcast. A recipe is not, because it runs as the user's script."""
    return file.startswith(PACKAGE) and not file.startswith(RECIPES)


def is_torch(file: str) -> bool:
    """Whether a file is part of the PyTorch that the job has imported."""
    torch = sys.modules.get("torch")
    return torch is not None and file.startswith(folder_of(torch))


def is_installed(file: str) -> bool:
    """Whether a file belongs to an installed package or to the standard library.

    Unsloth writes its versions of other libraries' trainers into the job's folder.
    """
    folders = ("-packages" + os.sep, "unsloth_compiled_cache" + os.sep)
    return folders[0] in file or folders[1] in file or file.startswith(_STANDARD_LIBRARY)


@functools.cache
def is_users(file: str) -> bool:
    """Whether a file holds the user's own code: their script, or a module of their project."""
    return not (file.startswith(("<", PACKAGE)) or is_installed(file))


def module_of(frame: FrameType) -> str:
    """The dotted name of the module whose code a frame runs, or "" if it has none."""
    return str(frame.f_globals.get("__name__", ""))


def job_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of an exception's traceback that are not ours, from the outermost inwards."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not is_ours(frame.filename)]


def failing_line(frames: Sequence[traceback.FrameSummary]) -> str | None:
    """The innermost of these frames that is outside torch, as "file:line"."""
    frame = next((frame for frame in reversed(frames) if not is_torch(frame.filename)), None)
    return site(frame.filename, frame.lineno) if frame else None


def running_line() -> str:
    """The line that the user would call responsible for what is running now, as "file:line".

    That is the nearest line of their own code. If their code only started a library's loop, as
    `trainer.train()` does, it is the nearest line of a library other than torch.
    """
    frame: FrameType | None = sys._getframe(1)
    lines: list[str] = []
    while frame is not None and len(lines) < _MAX_LIBRARY_FRAMES:
        file = frame.f_code.co_filename
        if not (is_ours(file) or is_torch(file) or file.startswith("<frozen")):
            lines.append(site(file, frame.f_lineno))
            if not is_installed(file):
                return lines[0] if _is_top_of_script(frame) else lines[-1]
        frame = frame.f_back
    return lines[0] if lines else ""


def _is_top_of_script(frame: FrameType) -> bool:
    in_a_cell = notebook is not None and frame.f_code.co_filename == notebook.file
    return frame.f_back is None or (in_a_cell and frame.f_code.co_name == "<module>")
