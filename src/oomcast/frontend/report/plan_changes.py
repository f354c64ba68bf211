"""Words what changes in a job as it runs, and when."""

from __future__ import annotations

from oomcast.common.capture.changes import Change
from oomcast.common.messages.text import Text, text
from oomcast.frontend.plan.verdict import Result

MAX_CHANGES = 6


def change_sentences(result: Result) -> list[Text]:
    changes = sorted(result.capture.all(Change), key=lambda change: change.step)
    found = [describe_change(change) for change in changes[:MAX_CHANGES]]
    if more := len(changes) - len(found):
        found.append(text("changes.more", count=more))
    return found


def describe_change(change: Change) -> Text:
    exact = change.earliest >= change.step
    when = text(
        "changes.from" if exact else "changes.between", step=change.step, earliest=change.earliest
    )
    if change.kind == "occasional":
        name = "changes.once" if change.count == 1 else "changes.occasional"
        found = text(name, step=change.step, count=change.count)
    else:
        amount = text("changes.more_memory" if change.growth > 0 else "changes.less_memory")
        found = text(f"changes.{change.kind}", when=when, size=abs(change.growth), amount=amount)
    return text("plan.at", what=found, site=change.site) if change.site else found
