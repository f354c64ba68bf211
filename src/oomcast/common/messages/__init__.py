"""This package holds every sentence that oomcast shows to a person, in English and in Chinese.

Each file maps ids to (English, Chinese) pairs. Code picks a message with `text(id, **values)`, from
text.py, and it is put into a language only when it is shown. A message should make sense to a
reader who sees nothing else.

A capture stores a sentence as its id and its values. So an id that can reach a capture is never
renamed or removed, and never gains a value. Its wording is free to change.
"""

from oomcast.common.messages import (
    causes,
    changes,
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
    notebook,
    plan,
    progress,
    question,
    rollouts,
    run,
    scan,
    selftest,
    stacks,
    timing,
    virtual,
)

MESSAGES: dict[str, tuple[str, str]] = {
    **causes.MESSAGES,
    **changes.MESSAGES,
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
    **notebook.MESSAGES,
    **plan.MESSAGES,
    **progress.MESSAGES,
    **question.MESSAGES,
    **rollouts.MESSAGES,
    **run.MESSAGES,
    **scan.MESSAGES,
    **selftest.MESSAGES,
    **stacks.MESSAGES,
    **timing.MESSAGES,
    **virtual.MESSAGES,
}
