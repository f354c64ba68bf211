"""The two kinds of failure that the command line turns into a message and an exit code."""

from __future__ import annotations

from oomcast.common.messages.text import Text


class OomcastError(Exception):
    """No answer could be given, through no fault of the input."""

    exit_code = 3

    def __init__(self, message: Text) -> None:
        super().__init__(message)
        self.message = message


class InputError(OomcastError):
    """The arguments or a file are wrong, and the person can mend them."""

    exit_code = 2
