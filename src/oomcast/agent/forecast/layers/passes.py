"""Runs one pass through a list of layers: it executes some, plays the others, and checks them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from oomcast.agent.forecast.layers.playback import PlayedCall
from oomcast.agent.forecast.layers.tapes import Backward, Layer, WatchedCall

MIN_GROUP = 4  # layers, of which the first and the last are always executed


class Group(NamedTuple):
    """The layers that did just the same in a pass that executed them all, by their positions."""

    first: int
    middle: frozenset[int]  # These may be played.
    last: int
    kept: frozenset[int]  # as in `Backward`

    @property
    def positions(self) -> list[int]:
        return [self.first, *self.middle, self.last]


@dataclass
class _Calls:
    """The calls of one group's layers in one pass."""

    kept: frozenset[int]  # what the played calls hold for backward
    source: WatchedCall | None = None  # whose forward tape is played
    last: WatchedCall | None = None
    played: list[PlayedCall] = field(default_factory=list)
    witness: WatchedCall | None = None  # the first that was played, watched as if it were not

    def backward(self) -> Backward | None:
        """The tape for backward, if it continues the tape that was played in forward.

        It is the last layer's, unless each layer is recomputed just before its own backward pass.
        """
        assert self.source is not None
        call = self.source if self.source.backward else self.last
        fits = call and not call.frees_others and call.forward == self.source.forward
        return call.backward if call and fits else None


class Pass:
    """Each layer of a list is called at most once in a pass.

    With no `groups`, it executes every layer, and `learn` then finds them. `is_unchanged` says
    whether the layer at a position is still described as it was when the pass began.
    """

    def __init__(self, groups: list[Group] | None, is_unchanged: Callable[[int], bool]) -> None:
        self.groups = groups
        self.positions: set[int] = set()  # of the layers that have been called
        self._is_unchanged = is_unchanged
        self._watched: list[WatchedCall] = []  # of the layers that are in no group
        self._calls = {group: _Calls(group.kept) for group in groups or ()}
        self._group_of = {at: group for group in self._calls for at in group.positions}

    @property
    def played(self) -> int:
        return sum(len(calls.played) for calls in self._calls.values())

    def call(
        self, layer: Layer, arguments: Hashable, hidden: torch.Tensor, execute: Callable[[], object]
    ) -> object:
        self.positions.add(layer.position)
        watched, group = WatchedCall(layer, arguments), self._group_of.get(layer.position)
        if group is None:
            self._watched.append(watched)
            return watched.run(execute, hidden)
        calls = self._calls[group]
        if calls.source and calls.source.frees_others and not calls.played:
            calls.source = None
        source = calls.source
        if layer.position == group.last:
            calls.last = watched
        elif source and source.forward and not calls.last and source.arguments == arguments:
            if source.backward and not calls.played:  # A checkpoint has run that pass already.
                calls.kept = source.backward.kept
            played = PlayedCall(layer, source.forward, calls.kept, calls.backward)
            calls.played.append(played)
            if calls.witness:
                return played.run(hidden)
            calls.witness, execute = watched, functools.partial(played.run, hidden)
        result = watched.run(execute, hidden)
        if not source and watched.forward and self._is_unchanged(layer.position):
            calls.source = watched
        return result

    def doubt(self) -> str | None:
        """Say why the layers that were played may not have done what executing them would."""
        for calls in self._calls.values():
            if not calls.played:
                continue
            source, last, witness = calls.source, calls.last, calls.witness
            assert source is not None and witness is not None
            if not (last and last.is_complete and all(call.is_complete for call in calls.played)):
                return (last and last.obstacle) or "the pass did not go through them all"
            if not _agree(source, last) or (last.backward and last.backward.kept != calls.kept):
                return "the first and the last of them differ"
            if not _agree(witness, last):
                return "playing one differs from executing one"
        return None

    def learn(self, descriptions: tuple[Hashable, ...]) -> list[Group]:
        """Group the layers that did the same. The first call may have prepared for the others."""
        alike: list[list[WatchedCall]] = []
        for call in self._watched[1:]:
            if call.is_complete:
                same = (
                    calls
                    for calls in alike
                    if descriptions[calls[0].layer.position] == descriptions[call.layer.position]
                    and _agree(calls[0], call)
                )
                if found := next(same, None):
                    found.append(call)
                else:
                    alike.append([call])
        return list(_groups(alike))

    def extended(self, descriptions: tuple[Hashable, ...]) -> Iterator[Group]:
        """Yield the groups, each with the list's final layer if that did just what its own did."""
        final = self._watched[-1] if self._watched else None
        for group, calls in self._calls.items():
            if final and calls.last and final.is_complete and not final.frees_others:
                position = final.layer.position
                follows = (position > group.last) == (group.last > group.first)
                is_alike = descriptions[position] == descriptions[group.last]
                if follows and is_alike and _agree(calls.last, final):
                    group = Group(group.first, group.middle | {group.last}, position, group.kept)
            yield group

    def obstacles(self) -> set[str]:
        return {call.obstacle for call in self._watched if call.obstacle}


def _groups(alike: list[list[WatchedCall]]) -> Iterator[Group]:
    for first, *others in alike:
        # The first is the last in backward, so it may be the one to free what they all share.
        clean = [call.layer.position for call in others if not call.frees_others]
        if 1 + len(clean) >= MIN_GROUP:
            kept = first.backward.kept if first.backward else frozenset()
            yield Group(first.layer.position, frozenset(clean[:-1]), clean[-1], kept)


def _agree(one: WatchedCall, other: WatchedCall) -> bool:
    same_tapes = one.forward == other.forward and one.backward == other.backward
    return one.arguments == other.arguments and same_tapes
