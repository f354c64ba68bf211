"""This module gives the job a copy-on-write view of the machine's files.

The view is kept on disk, in the scratch folder, so that all of the job's processes share it:

- `upper/PATH` is the job's own version of PATH.
- A plain file `gone/PATH` hides the real PATH, and all that is under it.
- A renamed file is not copied until it is written to. Until then it is a symbolic link through
  `real/`, which points to the root and tells it from the job's own links.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posix  # the same functions as in `os`, and never patched
import stat
import sys
from collections.abc import Sequence
from types import FrameType

NOT_REDIRECTED = ("/dev/", "/proc/", "/sys/")
MAX_LINKS = 40  # symbolic links in one path, as in Linux
NOBODY = 65534  # the id that a user namespace shows for any owner or group that it does not map
# The modules that may really write to a download cache.
DOWNLOADERS = ("huggingface_hub.file_download", "huggingface_hub._snapshot_download")


def failure(code: int) -> OSError:
    """Make the error that a system call raises for this `errno` code."""
    return OSError(code, os.strerror(code))


def mode_of(location: str) -> int:
    """Return a file's type and permissions, or 0 if there is no such file."""
    try:
        return posix.lstat(location).st_mode
    except OSError:
        return 0


class CopyOnWriteView:
    """Translates the paths that the job uses into the places on disk to read or write.

    Throughout, a `path` is absolute and resolved, as the job sees it, and a `location` is on the
    real disk. `caches` are the download caches, and `overlaid` are the folders that the kernel has
    covered with an overlay.
    """

    def __init__(self, scratch: str, caches: Sequence[str], overlaid: Sequence[str]) -> None:
        root = f"{scratch}/copies"
        self._scratch, self._root = f"{scratch}/", root
        self._used = False
        self._upper, self._gone, self._real = f"{root}/upper", f"{root}/gone", f"{root}/real"
        self._caches = tuple(f"{folder}/" for folder in caches)
        self._overlaid = tuple(f"{folder}/" for folder in overlaid)

    @property
    def used(self) -> bool:
        """Whether any process has changed anything yet. Until then, reads need no translation."""
        self._used = self._used or posix.access(self._root, os.F_OK)
        return self._used

    def seen_as(self, location: str) -> str:
        """Return the path at which the job sees a location."""
        return location.removeprefix(self._upper) or "/"

    def resolve(self, name: str, follow: bool = True) -> str:
        """Do `os.path.realpath` in this view. Without `follow`, a final link is left as it is."""
        name = self.seen_as(name if name.startswith("/") else f"{posix.getcwd()}/{name}")
        path, links = "", 0
        parts = [part for part in name.split("/") if part][::-1]  # a stack, with the next one last
        while parts:
            part = parts.pop()
            if part in (".", ".."):
                path = path.rpartition("/")[0] if part == ".." else path
                continue
            location = self.locate(f"{path}/{part}")
            if not ((parts or follow) and stat.S_ISLNK(mode_of(location))):
                path = f"{path}/{part}"
                continue
            if (links := links + 1) > MAX_LINKS:
                raise failure(errno.ELOOP)
            target = posix.readlink(location)
            if path.startswith("/proc/") and not target.startswith("/"):  # a pipe, say
                return f"{path}/{part}"
            path = "" if target.startswith("/") else path
            parts += [part for part in self.seen_as(target).split("/") if part][::-1]
        return path or "/"

    def locate(self, path: str) -> str:
        """Return the location to read `path` from. There may be no file there."""
        if not self.used:
            return path
        ours = self._upper + path
        mode = mode_of(ours)
        if stat.S_ISLNK(mode) and (target := posix.readlink(ours)).startswith(self._real + "/"):
            return target.removeprefix(self._real)
        if self._hidden(path) or (mode and not (stat.S_ISDIR(mode) and mode_of(path))):
            return ours
        return path

    def names(self, path: str) -> list[str]:
        """List a folder as the job sees it: with its new files, and without its deleted ones."""
        location = self.locate(path)
        names = posix.listdir(location)
        if location == path and self.differs(path):
            names = [name for name in names if not self._hidden(os.path.join(path, name))]
            with contextlib.suppress(OSError):
                names += posix.listdir(self._upper + path)
        return list(dict.fromkeys(names))

    def differs(self, path: str) -> bool:
        """Whether the job has changed `path`, or anything under it."""
        marks = (self._upper + path, self._gone + path)
        return self.used and (any(map(mode_of, marks)) or self._hidden(path))

    def is_direct(self, path: str) -> bool:
        """Whether `path` can be written in place: the kernel allows it, and it harms nothing."""
        if f"{path}/".startswith(self._scratch):
            return True
        if f"{path}/".startswith(self._caches):  # Only a download may, not a script that saves.
            parent = os.path.dirname(path)
            return _downloading() and self.locate(path) == path and self.locate(parent) == parent
        if path.startswith(self._overlaid) and not self.differs(path):
            parent = os.path.dirname(path)
            return self.locate(parent) == parent and _can_be_copied_up(path, self._overlaid)
        return path.startswith(NOT_REDIRECTED) and not path.startswith("/dev/shm/")

    def for_writing(self, path: str, keep: bool = True) -> str:
        """Return the location to write `path` at. With `keep`, its contents are copied there."""
        location, ours = self.locate(path), self._upper + path
        mode = mode_of(location)
        if self.is_direct(path) or (mode and not stat.S_ISREG(mode)):
            return location  # opening a folder fails by itself, and a pipe holds nothing
        self.prepare(path)
        if mode and location != ours:
            _erase(ours)
            _copy(location if keep else os.devnull, ours, mode)
        return ours

    def for_creating(self, path: str) -> str:
        """Return the location for a new file at `path`. Raise `FileExistsError` if there is one."""
        if mode_of(self.locate(path)):
            raise failure(errno.EEXIST)
        return self.prepare(path)

    def prepare(self, path: str) -> str:
        """Create the folders above the job's own version of `path`, and return its location."""
        if self.is_direct(path):
            return path
        parent = os.path.dirname(path)
        if not stat.S_ISDIR(posix.stat(self.locate(parent)).st_mode):
            raise failure(errno.ENOTDIR)
        _make_folders(self._upper + parent)
        return self._upper + path

    def remove(self, path: str, folder: bool) -> None:
        """Delete a file, or an empty folder, from the job's view."""
        if stat.S_ISDIR(posix.lstat(self.locate(path)).st_mode) != folder:
            raise failure(errno.ENOTDIR if folder else errno.EISDIR)
        if folder and self.names(path):
            raise failure(errno.ENOTEMPTY)
        if self.is_direct(path):
            _erase(path)
            return
        _erase(self._upper + path)
        if mode_of(path) and not self._hidden(path):
            _erase(self._gone + path)
            _make_folders(os.path.dirname(self._gone + path))
            _copy(os.devnull, self._gone + path, 0)

    def rename(self, source: str, target: str) -> None:
        location = self.locate(source)
        folder = stat.S_ISDIR(posix.lstat(location).st_mode)
        if source == target:
            return
        if target.startswith(source + "/"):
            raise failure(errno.EINVAL)
        if mode_of(self.locate(target)):
            self.remove(target, folder)
        destination = self.prepare(target)
        if folder:
            posix.mkdir(destination)
            for name in self.names(source):
                self.rename(f"{source}/{name}", f"{target}/{name}")
        else:
            self.duplicate(source, target)
        self.remove(source, folder)

    def duplicate(self, source: str, target: str) -> None:
        """Make `target` a file with `source`'s contents, by a link where that is safe."""
        location, destination = self.locate(source), self.for_creating(target)
        mode = posix.lstat(location).st_mode
        if stat.S_ISLNK(mode):
            posix.symlink(posix.readlink(location), destination)
        elif location == self._upper + source or self.is_direct(source):
            try:
                posix.link(location, destination)
            except OSError:  # another file system, or the first version of Landlock
                _copy(location, destination, mode)
        elif destination == target:
            _copy(location, destination, mode)
        else:
            with contextlib.suppress(FileExistsError):
                posix.symlink("/", self._real)
            posix.symlink(self._real + location, destination)

    def _hidden(self, path: str) -> bool:
        """Whether the job has deleted the real `path`, or a folder above it."""
        try:
            return stat.S_ISREG(posix.lstat(self._gone + path).st_mode)
        except OSError as error:
            return error.errno == errno.ENOTDIR


def _downloading() -> bool:
    """Whether the caller is huggingface_hub, downloading a file."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in DOWNLOADERS:
        frame = frame.f_back
    return frame is not None


def _can_be_copied_up(path: str, overlays: tuple[str, ...]) -> bool:
    """Whether the kernel's overlay can make its own copy of `path` when it is written to.

    In a user namespace it cannot if the file, or a folder above it, has another owner or group.
    """
    while path.startswith(overlays):
        with contextlib.suppress(OSError):
            status = posix.lstat(path)
            if NOBODY in {status.st_uid, status.st_gid} - {os.geteuid(), os.getegid()}:
                return False
        path = os.path.dirname(path)
    return True


def _make_folders(location: str) -> None:
    if not mode_of(location):
        _make_folders(os.path.dirname(location))
        with contextlib.suppress(FileExistsError):
            posix.mkdir(location)


def _erase(location: str) -> None:
    if stat.S_ISDIR(mode := mode_of(location)):
        for name in posix.listdir(location):
            _erase(f"{location}/{name}")
        posix.rmdir(location)
    elif mode:
        posix.unlink(location)


def _copy(source: str, target: str, mode: int) -> None:
    """Copy a file, leaving runs of zeros as holes. A dry run's checkpoint is nearly all zeros."""
    flags, permissions = os.O_WRONLY | os.O_CREAT, stat.S_IMODE(mode) | 0o600
    with (
        open(posix.open(source, os.O_RDONLY), "rb") as old,
        open(posix.open(target, flags, permissions), "wb") as new,
    ):
        while chunk := old.read(2**20):
            if chunk.count(0) == len(chunk):
                new.seek(len(chunk), os.SEEK_CUR)
            else:
                new.write(chunk)
        new.truncate()
