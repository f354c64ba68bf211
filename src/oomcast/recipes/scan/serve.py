"""The child's main loop, which reads samples on standard input and answers on standard output."""

from __future__ import annotations

import os
import pickle
import sys
from typing import BinaryIO

from oomcast.common.errors import InputError
from oomcast.common.messages.text import Text, text
from oomcast.recipes.scan.protocol import Reply
from oomcast.recipes.scan.tokens import Meter

PACKAGES = {"PIL": "pillow"}  # modules whose package has another name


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


def _send(reply: Reply | Text, file: BinaryIO) -> None:
    pickle.dump(reply, file)
    file.flush()
