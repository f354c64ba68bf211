"""Makes the kernel refuse writes, with Landlock on Linux and `sandbox-exec` on macOS.

The macOS path has never been tried, so `barrier_warning` does not count on it.
"""

from __future__ import annotations

import ctypes
import functools
import json
import os
import struct
import sys

SANDBOX_EXEC = "/usr/bin/sandbox-exec"
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/ptmx", "/dev/pts", "/dev/shm")
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2
# Landlock does not cover chmod, chown, utime or extended attributes, nor truncate before its
# version 3. Per machine: the audit architecture, truncate, and the others (asm/unistd.h).
SYSTEM_CALLS = {
    "x86_64": (
        0xC000003E,
        76,
        (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280),
    ),
    "aarch64": (0xC00000B7, 45, (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88)),
}
NEWER_CALLS = (452, 463, 466)  # fchmodat2, setxattrat, removexattrat: the same on every machine


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> None:
    """Raise `OSError` if a C call failed."""
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def available() -> bool:
    return os.path.exists(SANDBOX_EXEC) if sys.platform == "darwin" else _landlock_version() > 0


def _landlock_version() -> int:
    try:
        import landlock

        ctypes.set_errno(0)
        return int(landlock.landlock_abi_version())
    except (ImportError, OSError):
        return 0


def confine(writable: list[str], *, metadata: bool) -> None:
    """From here on, let this process and its children write only under `writable`.

    With `metadata`, they cannot change modes, owners or times either.
    """
    from landlock import FSAccess, Ruleset

    reading = FSAccess.EXECUTE | FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.IOCTL_DEV
    ctypes.set_errno(0)  # the library takes any earlier error for its own
    rules = Ruleset(FSAccess.all() & ~reading)
    for path in filter(os.path.exists, (*writable, *DEVICES, "/proc")):
        rules.allow(path, rules=None if os.path.isdir(path) else FSAccess.WRITE_FILE)
    rules.apply()
    if metadata and os.uname().machine in SYSTEM_CALLS:
        _ignore_changes_to_metadata()


def _ignore_changes_to_metadata() -> None:
    """Install a seccomp filter under which chmod and its like do nothing."""
    architecture, truncate, others = SYSTEM_CALLS[os.uname().machine]
    calls = [*others, *NEWER_CALLS, *([truncate] if _landlock_version() < 3 else [])]
    load, jump_if_equal, answer, allow, succeed = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050000
    program = [
        (load, 0, 0, 4),
        (jump_if_equal, 0, len(calls) + 1, architecture),
        (load, 0, 0, 0),
        *((jump_if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)),
        (answer, 0, 0, allow),
        (answer, 0, 0, succeed),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    checked(libc().prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), header, 0, 0))


def sandboxed(command: list[str], writable: list[str]) -> list[str]:
    """Wrap a command in macOS's `sandbox-exec`."""
    folders = [f"(subpath {json.dumps(path, ensure_ascii=False)})" for path in (*writable, "/dev")]
    profile = f"(version 1)(allow default)(deny file-write*)(allow file-write* {' '.join(folders)})"
    return [SANDBOX_EXEC, "-p", profile, *command]
