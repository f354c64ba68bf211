"""Every sentence that a person reads, by its id, in English and in Chinese.

A capture stores a sentence as its id and its values. So an id that can reach a capture is never
renamed or removed, and never gains a value. Its wording is free to change.
"""

from oomcast.common.messages import (
    causes,
    cli,
    clues,
    explain,
    findings,
    fixes,
    forecast,
    futile,
    guard,
    html,
    launch,
    plan,
    question,
    remedies,
    run,
    scan,
    virtual,
)

MESSAGES: dict[str, tuple[str, str]] = {
    **causes.MESSAGES,
    **cli.MESSAGES,
    **clues.MESSAGES,
    **explain.MESSAGES,
    **findings.MESSAGES,
    **fixes.MESSAGES,
    **forecast.MESSAGES,
    **futile.MESSAGES,
    **guard.MESSAGES,
    **html.MESSAGES,
    **launch.MESSAGES,
    **plan.MESSAGES,
    **question.MESSAGES,
    **remedies.MESSAGES,
    **run.MESSAGES,
    **scan.MESSAGES,
    **virtual.MESSAGES,
}
