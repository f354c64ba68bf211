"""Lets the trial of a fix play layers from its first pass on, as the first forecast has shown.

That forecast executed every layer, and so knows which ones do the same. A fix changes them alike,
or else their descriptions tell them apart. The trial's passes are checked like any others.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence

from oomcast.agent.forecast.layers.likeness import Mode
from oomcast.agent.forecast.layers.passes import MIN_GROUP, Group
from oomcast.agent.forecast.layers.tapes import INPUT

Alike = list[list[int]]  # sets of a list's layers that do the same, each as sorted positions


def narrowed(alike: Alike | None, other: Iterable[Iterable[int]]) -> Alike:
    """Return the layers that are alike by both accounts. None is no account."""
    sets = list(map(set, other))
    if alike is not None:
        sets = [each.intersection(known) for each in sets for known in alike]
    return sorted(sorted(each) for each in sets if len(each) >= MIN_GROUP)


def groups_for(alike: Alike, descriptions: Sequence[Hashable], mode: Mode) -> list[Group]:
    """Return the groups for this process's first pass in a mode.

    The list's two ends are in none. A fix may leave one-time work to them, or change the gradient
    that comes in, as a fused loss does.
    """
    if mode.records_graph and not (mode.is_checkpointed or mode.in_backward):
        return []  # Only a backward pass would show what such a layer saves for it.
    described = collections.defaultdict[Hashable, list[int]](list)
    for position in range(1, len(descriptions) - 1):
        described[descriptions[position]].append(position)
    kept, step = frozenset([INPUT] if mode.is_checkpointed else []), -1 if mode.in_backward else 1
    in_order = (positions[::step] for positions in narrowed(alike, described.values()))
    return [Group(first, frozenset(middle), last, kept) for first, *middle, last in in_order]
