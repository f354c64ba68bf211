"""The language of the sentences that the job's process prints or raises by itself.

Most sentences go into the capture as ids, and our process renders them. These cannot wait for
that, and must be in the same language: the request's, or the locale's if oomcast did not start
the job.
"""

from __future__ import annotations

import sys

from oomcast.common.errors import OomcastError
from oomcast.common.messages.text import Text, locale_language

requested: str | None = None  # `agent.start` sets it from the request.


def render(message: Text) -> str:
    return message.render(requested or locale_language())


def say(message: Text) -> None:
    """Print a line on the job's standard error."""
    print(f"oomcast: {render(message)}", file=sys.stderr, flush=True)


def translated(error: OomcastError) -> OomcastError:
    """The same error, which a traceback will now show in this language."""
    error.args = (render(error.message),)
    return error
