"""This module holds blocks, and the pools that keep the free ones in order.

It is plain Python. Where a C compiler exists, `blocks.pxd` gives it C types and it is compiled.
"""

from __future__ import annotations

from typing import Any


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
        self.place = 0  # its index in the pool when it was added, which often saves a search


class Pool:
    """The free blocks of one stream and size class, sorted by size and then by address."""

    def __init__(self, stream: int, small: bool) -> None:
        self.stream = stream
        self.small = small
        self.blocks: list[Block] = []
        self.unmapped: list[Block] = []  # ranges of expandable segments that have no memory
        # A chain of merged-away blocks to reuse. New objects would trigger Python's collector.
        self._spare: Block | None = None

    def search(self, size: int, address: int) -> int:
        """Return the index of the first block that does not sort before (size, address)."""
        blocks = self.blocks
        low, high = 0, len(blocks)
        while low < high:
            middle = (low + high) >> 1
            block = blocks[middle]
            if block.size < size or (block.size == size and block.address < address):
                low = middle + 1
            else:
                high = middle
        return low

    def add(self, block: Block) -> None:
        block.place = self.search(block.size, block.address)
        self.blocks.insert(block.place, block)

    def remove(self, block: Block) -> None:
        place = block.place
        if place >= len(self.blocks) or self.blocks[place] is not block:
            place = self.search(block.size, block.address)
        self.blocks.pop(place)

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
