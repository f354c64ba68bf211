"""The two kinds of failure that the command line turns into a message and an exit code."""

from __future__ import annotations

from oomcast.common.messages.text import Text


class OomcastError(Exception):
    """An error that prevents an answer, through no fault of the input."""

    exit_code = 3

    def __init__(self, message: Text) -> None:
        super().__init__(message)
        self.message = message


class InputError(OomcastError):
    """An error in the arguments or in a file, which the user can correct."""

    exit_code = 2
