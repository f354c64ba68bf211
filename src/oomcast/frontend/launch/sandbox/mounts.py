"""Gives a process a private view of the files, in which every write lands in the scratch folder.

The process gets a mount namespace of its own. Folders are covered with overlayfs, and what cannot
be covered becomes read-only. It needs Linux 5.12 or newer, and root or user namespaces.
"""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import re
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from oomcast.common import debug
from oomcast.frontend.launch.sandbox.restrict import checked, libc
from oomcast.frontend.launch.scratch import Scratch

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
SYS_MOUNT_SETATTR, AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
SYSTEM = ("/proc", "/sys", "/dev", "/run", "/snap", "/boot")
# Touching a dead network mount would hang, so those are covered only where the command points.
LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "rootfs"}
GPU_DEVICES = ("/dev/nvidia*", "/dev/kfd", "/dev/dxg")
MAX_OVERLAYS = 200


def overlay_everything(scratch: Scratch, writable: list[str], places: list[str]) -> list[str]:
    """Overlay this process's file system, and return the folders that were overlaid.

    The `writable` folders stay real. Those that hold `places`, which the job uses, are covered
    first.
    """
    privileged = _unshare()
    _mount("none", "/", flags=MS_REC | MS_PRIVATE)
    places = [os.path.realpath(place) for place in places]
    real = {path: os.open(path, os.O_PATH) for path in writable}
    store = f"/proc/self/fd/{real[str(scratch.root)]}/overlays"  # scratch is about to be covered
    overlaid = []
    for index, folder in enumerate(_coverable(places)[:MAX_OVERLAYS]):
        if not any(_within(folder, path) for path in writable):
            try:
                _overlay(folder, f"{store}/{index}", places, privileged)
            except OSError as error:  # It becomes read-only, and Python's layer covers it.
                debug.caught(f"mounting an overlay on {folder}", error)
            else:
                overlaid.append(folder)
    if not set(overlaid) - {"/dev/shm"}:
        raise OSError("no folder could be overlaid")
    for path, descriptor in real.items():
        _mount(f"/proc/self/fd/{descriptor}", path, flags=MS_BIND | MS_REC)
    for device in (path for pattern in GPU_DEVICES for path in glob.glob(pattern)):
        if not os.path.isdir(device):
            _mount(os.devnull, device, flags=MS_BIND)
    _set_read_only("/", True)
    for path in (*overlaid, *writable, "/proc", "/dev/shm"):
        with contextlib.suppress(OSError):  # it was read-only to begin with
            _set_read_only(path, False)
    return overlaid


def _unshare() -> bool:
    """Enter a new mount namespace. Returns True if that needed no user namespace."""
    if libc().unshare(CLONE_NEWNS) == 0:
        return True
    user, group = os.geteuid(), os.getegid()
    checked(libc().unshare(CLONE_NEWUSER | CLONE_NEWNS))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


def _coverable(places: list[str]) -> list[str]:
    """List the largest folders that hold no mount point, since an overlay would hide one."""
    mounted = _mount_points()

    def wanted(folder: str) -> bool:
        return any(_within(place, folder) for place in places)

    def visit(folder: str) -> Iterator[str]:
        if not wanted(folder) and (folder in SYSTEM or mounted.get(folder, "ext4") not in LOCAL):
            return
        if os.path.islink(folder) or not os.path.isdir(folder) or folder in SYSTEM[:3]:
            return
        if not any(point != folder and _within(point, folder) for point in mounted):
            yield folder
            return
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(folder)):
                yield from visit(os.path.join(folder, name))

    found = [*visit("/dev/shm"), *visit("/")]
    return sorted(found, key=lambda folder: (not wanted(folder), folder.count("/")))


def _mount_points() -> dict[str, str]:
    def unescape(field: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), field))

    rows = [line.split() for line in Path("/proc/self/mounts").read_bytes().splitlines()]
    return {unescape(row[1]): row[2].decode() for row in rows}


def _overlay(folder: str, store: str, places: list[str], privileged: bool) -> None:
    os.makedirs(f"{store}/work")
    os.symlink(folder, f"{store}/covered")
    _mirror(folder, f"{store}/upper")
    # In a user namespace the kernel cannot copy up a folder that belongs to someone else.
    for place in () if privileged else places:
        for parent in map(str, (*reversed(Path(place).parents), place)):
            if parent != folder and _within(parent, folder) and os.path.isdir(parent):
                _mirror(parent, f"{store}/upper{parent.removeprefix(folder)}")
    lower = os.open(folder, os.O_PATH)  # by descriptor: a name may hold commas and colons
    layers = f"lowerdir=/proc/self/fd/{lower},upperdir={store}/upper,workdir={store}/work"
    # `volatile` spares a sync of the whole disk; `metacopy` renames a checkpoint without copying.
    options = "redirect_dir=on,metacopy=on" if privileged else "userxattr"
    try:
        _mount("overlay", folder, "overlay", options=f"{layers},volatile,{options}")
    finally:
        os.close(lower)


def _mirror(folder: str, copy: str) -> None:
    """Make an empty folder with the mode and, if allowed, the owner of another."""
    os.makedirs(copy, exist_ok=True)
    status = os.stat(folder)
    os.chmod(copy, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
    with contextlib.suppress(OSError):
        os.chown(copy, status.st_uid, status.st_gid)


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    checked(libc().mount(*names, ctypes.c_ulong(flags), os.fsencode(options)))


def _set_read_only(path: str, read_only: bool) -> None:
    """Make all mounts under `path` read-only, or, if not `read_only`, that one writable."""
    change = (MOUNT_ATTR_RDONLY, 0) if read_only else (0, MOUNT_ATTR_RDONLY)
    attributes = struct.pack("4Q", *change, 0, 0)
    flags, size = AT_RECURSIVE if read_only else 0, ctypes.c_size_t(len(attributes))
    checked(libc().syscall(SYS_MOUNT_SETATTR, AT_FDCWD, os.fsencode(path), flags, attributes, size))
