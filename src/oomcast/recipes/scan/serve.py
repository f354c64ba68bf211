"""The child's loop: samples come on standard input, and lengths leave on standard output."""

from __future__ import annotations

import os
import pickle
import sys
from typing import Any, BinaryIO

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.recipes.scan.tokens import Meter

PACKAGES = {"PIL": "pillow"}


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not get among the replies
    try:
        meter = Meter(pickle.load(sys.stdin.buffer))
        while samples := pickle.load(sys.stdin.buffer):
            _send(meter.measure(samples), replies)
    except InputError as error:
        _send(error.message, replies)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        package = PACKAGES.get(module, module)
        _send(text("scan.needs", package=package, python=sys.executable), replies)


def _send(reply: Any, file: BinaryIO) -> None:
    pickle.dump(reply, file)
    file.flush()
