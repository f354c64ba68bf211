"""This module models the addresses that the driver gives to segments.

Addresses matter because the allocator chooses the lowest of several equally large free blocks.
"""

from __future__ import annotations

import bisect
from typing import Protocol

GRANULE = 32 * 2**20  # The driver reserves address space in multiples of this.
TOP = 2**47  # the end of a Linux process's address space


class Addresses(Protocol):
    """A source of addresses for segments. Tests supply one that follows a real recording."""

    def take(self, size: int) -> int:
        """Return the address of a new segment."""

    def give_back(self, address: int, size: int) -> None:
        """Note that a segment has been released."""


class DriverAddresses:
    """Places segments as recordings of `cudaMalloc` on Linux show that the driver does.

    The driver reserves address space in multiples of 32 MiB, which the kernel places in the highest
    gap that has room for it and its alignment. A smaller segment goes into the unused end of an
    earlier reservation when there is one.
    """

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._reservations: dict[int, _Reservation] = {}
        self._with_room: dict[int, _Reservation] = {}

    def take(self, size: int) -> int:
        for reservation in self._with_room.values():
            if (address := reservation.find(size)) is not None:
                break
        else:
            reservation = self._reserve(-(-size // GRANULE) * GRANULE)
            address = reservation.start
        reservation.segments[address] = size
        if reservation.is_full():
            del self._with_room[reservation.start]
        return address

    def give_back(self, address: int, size: int) -> None:
        index = bisect.bisect_right(self._starts, address) - 1
        reservation = self._reservations[self._starts[index]]
        del reservation.segments[address]
        self._with_room[reservation.start] = reservation
        if not reservation.segments:
            del self._starts[index], self._reservations[reservation.start]
            del self._with_room[reservation.start]

    def _reserve(self, size: int) -> _Reservation:
        ceiling = TOP
        for start in reversed(self._starts):
            if ceiling - self._reservations[start].end >= size + GRANULE:
                break
            ceiling = start
        reservation = _Reservation(ceiling - size, ceiling)
        bisect.insort(self._starts, reservation.start)
        self._reservations[reservation.start] = self._with_room[reservation.start] = reservation
        return reservation


class _Reservation:
    """A range of address space, and the size of each segment in it by address."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.segments: dict[int, int] = {}

    def is_full(self) -> bool:
        return sum(self.segments.values()) == self.end - self.start

    def find(self, size: int) -> int | None:
        """Return the lowest address with `size` free bytes after it, if there is one."""
        candidate = self.start
        for address in sorted(self.segments):
            if address - candidate >= size:
                return candidate
            candidate = address + self.segments[address]
        return candidate if self.end - candidate >= size else None
