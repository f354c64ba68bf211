"""This module holds blocks, and the pools that keep the free ones in order.

It is plain Python. Where a C compiler exists, `blocks.pxd` gives it C types and it is compiled.
"""

from __future__ import annotations

from typing import Any

BINS_PER_DOUBLING = 16
BINS = 56 * BINS_PER_DOUBLING  # enough for any size that fits in 63 bits


class Block:
    """A part of a segment, either free or holding one tensor, linked to its neighbours there."""

    def __init__(self, pool: Pool, address: int, size: int) -> None:
        self.pool = pool
        self.address = address
        self.size = size
        # Each is a Block or None. The allocator knows which in ways that mypy cannot follow.
        self.before: Any = None
        self.after: Any = None
        self.busy = False  # allocated, or waiting for another stream
        self.mapped = True  # Only part of an expandable segment can lack physical memory.
        self.expandable = False
        self.shared = False  # another stream has used it
        self.cached_at = 0  # when it was freed, for garbage collection
        # While it is in its pool: its neighbours there, and its bin.
        self.smaller: Any = None
        self.larger: Any = None
        self.bin = 0


class Pool:
    """The free blocks of one stream and size class, linked in the order of size and then address.

    A replay spends most of its time here. So blocks of nearly the same size share a bin, and a
    search starts from the first block of its bin.
    """

    def __init__(self, stream: int, small: bool) -> None:
        self.stream = stream
        self.small = small
        self.unmapped: list[Block] = []  # ranges of expandable segments that have no memory
        self.end = Block(self, 0, 2**62)  # It closes the ring: after the largest, before the first.
        self.end.smaller = self.end.larger = self.end
        self.end.bin = BINS
        self._firsts: list[Block | None] = [None] * BINS
        # A chain of merged-away blocks to reuse. New objects would trigger Python's collector.
        self._spare: Block | None = None

    def blocks(self) -> list[Block]:
        """Return the free blocks, in order."""
        found, block = [], self.end.larger
        while block is not self.end:
            found.append(block)
            block = block.larger
        return found

    def search(self, size: int, address: int) -> Block:
        """Return the first block that does not sort before (size, address), or else `end`."""
        return self._search_from(_bin_of(size), size, address)

    def _search_from(self, index: int, size: int, address: int) -> Block:
        if index > self.end.smaller.bin or self.end.smaller is self.end:
            return self.end
        firsts = self._firsts
        while firsts[index] is None:
            index += 1
        block: Any = firsts[index]
        while block.size < size or (block.size == size and block.address < address):
            block = block.larger
        return block  # type: ignore[no-any-return]

    def add(self, block: Block) -> None:
        block.bin = _bin_of(block.size)
        larger = self._search_from(block.bin, block.size, block.address)
        smaller = larger.smaller
        block.smaller, block.larger = smaller, larger
        smaller.larger = larger.smaller = block
        if smaller.bin != block.bin:
            self._firsts[block.bin] = block

    def remove(self, block: Block) -> None:
        smaller, larger = block.smaller, block.larger
        smaller.larger, larger.smaller = larger, smaller
        if smaller.bin != block.bin:
            self._firsts[block.bin] = larger if larger.bin == block.bin else None

    def split(self, block: Block, size: int) -> Block:
        """Keep the first `size` bytes in `block`, and return the rest. Neither is in the pool."""
        rest: Block = Block(self, 0, 0) if self._spare is None else self._spare
        self._spare = rest.after
        rest.address, rest.size = block.address + size, block.size - size
        rest.mapped, rest.expandable = block.mapped, block.expandable
        rest.busy = rest.shared = False
        rest.before, rest.after = block, block.after
        if block.after is not None:
            block.after.before = rest
        block.after, block.size = rest, size
        return rest

    def merge(self, block: Block) -> None:
        """Extend `block`, which is not in the pool, over the free blocks on either side of it.

        Mapped blocks merge only with mapped ones, and unmapped with unmapped.
        """
        other = block.before
        if other is not None and not other.busy and other.mapped == block.mapped:
            self._withdraw(other)
            block.address, block.size = other.address, block.size + other.size
            block.before = other.before
            if block.before is not None:
                block.before.after = block
            other.before, other.after, self._spare = None, self._spare, other
        other = block.after
        if other is not None and not other.busy and other.mapped == block.mapped:
            self._withdraw(other)
            block.size += other.size
            block.after = other.after
            if block.after is not None:
                block.after.before = block
            other.before, other.after, self._spare = None, self._spare, other

    def _withdraw(self, block: Block) -> None:
        if block.mapped:
            self.remove(block)
        else:
            self.unmapped.remove(block)


def _bin_of(size: int) -> int:
    """Return a number that rises with the size, by `BINS_PER_DOUBLING` each time that doubles."""
    size, doublings = size >> 9, 0
    while size >= 32 * BINS_PER_DOUBLING:
        size, doublings = size >> 5, doublings + 5
    while size >= 2 * BINS_PER_DOUBLING:
        size, doublings = size >> 1, doublings + 1
    return doublings * BINS_PER_DOUBLING + size
