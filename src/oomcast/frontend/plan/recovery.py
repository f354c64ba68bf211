"""Says what a job does about an OOM error that it catches itself."""

from __future__ import annotations

from oomcast.common.capture.changes import Recovery
from oomcast.common.messages.text import Text, text


def action(recovery: Recovery) -> Text:
    """Return the end of a sentence, such as "lowers the batch to 12"."""
    several = recovery.action == "skips" and len(recovery.steps) > 1
    name = "changes.skips_several" if several else f"changes.{recovery.action}"
    return text(name, step=recovery.steps[0], count=len(recovery.steps), after=recovery.batch_after)


def reason(recovery: Recovery) -> Text:
    found = text("changes.caught", step=recovery.steps[0], action=action(recovery))
    return text("plan.at", what=found, site=recovery.site) if recovery.site else found
