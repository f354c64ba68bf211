"""This module plays a span on a flat copy of the cache, which is quicker than the allocator.

Most spans are served wholly from cached blocks, and free only what they took. Of all the
allocator's decisions they need three: take the best fit, split it, and merge what is freed. Those
are made here, on arrays. If some request is not served, the copy is simply dropped.

It is plain Python. Where a C compiler exists, `cache_copy.pxd` gives it C types and it is compiled.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import MutableSequence

from oomcast.agent.forecast.model import trace
from oomcast.agent.forecast.replay import compiled_trace
from oomcast.common.allocator import blocks, core

# These are assigned, not imported, so that `cache_copy.pxd` can make them C variables.
ALLOCATE_SLOT = trace.ALLOCATE_SLOT
WIDTH = compiled_trace.WIDTH
MAX_SMALL = core.MAX_SMALL


def _numbers(kind: str, values: list[int], times: int = 1) -> MutableSequence[int]:
    """Repeat these values. Compiled code needs an array, and Python reads a list faster."""
    return (values if __file__.endswith(".py") else array(kind, values)) * times


END = 0  # the node that closes the ring of free nodes. Returned by `take`, it means "none fits".
WALL = 1  # the first node. One like it follows each free block, so that no two of those merge.
BUSY = -1  # in place of a node's bin
END_BIN = 62
ONE = 1  # As a C literal it would have only 32 bits.
MAX_UNITS = 2**14 - 1  # A size is binned in units of 512 bytes, or of 1 MiB in the large pool.
BIN_OF = _numbers("B", [int(4 * math.log2(units + 1)) for units in range(MAX_UNITS + 1)])
# The powers of two below 2**66 all leave different remainders by 67.
EXPONENT_OF = _numbers("B", [[2**n % 67 for n in range(66)].index(r or 1) for r in range(67)])


class PoolCopy:
    """A copy of one pool's free blocks. A block is a node: an index into each of these arrays.

    As in `Pool`, nodes are linked to their neighbours in memory, and the free ones also in the
    order of size and address. `_filled` has a bit for each bin that holds one.
    """

    def __init__(self, small: bool) -> None:
        self._shift = 9 if small else 20
        self._firsts = _numbers("i", [END], END_BIN + 1)
        self._make_room(0)

    def _make_room(self, nodes: int) -> None:
        sizes, indices = _numbers("q", [0], nodes), _numbers("i", [0], nodes)
        self._size, self._address, self._bin = sizes[:], sizes[:], indices[:]
        self._before, self._after = indices[:], indices[:]
        self._smaller, self._larger = indices[:], indices[:]
        self._unmapped = sizes[:]  # for a wall: the space that its block could grow into
        self._slot = indices[:]  # for a node that was taken

    def load(self, cache: core.CachedBlocks, requests: int) -> None:
        """Become a copy of these blocks, with room for so many requests."""
        layout = cache.layout
        self._min_spare, self._expandable = cache.min_spare, cache.expandable
        self._max_split, self._max_waste = cache.max_split, cache.max_waste
        self._used = WALL + 1 + 2 * (len(layout) // 3)
        if len(self._size) < self._used + requests:
            self._make_room(2 * (self._used + requests))
        self._size[END], self._bin[END], self._bin[WALL] = 2**62, END_BIN, BUSY
        self._smaller[END] = self._larger[END] = self._after[END] = END
        self._filled, self._spare = ONE << END_BIN, END
        self._after[WALL] = WALL + 1
        for index in range(len(layout) // 3):
            node = WALL + 1 + 2 * index
            self._size[node], self._address[node] = layout[3 * index], layout[3 * index + 1]
            self._unmapped[node], self._unmapped[node + 1] = 0, layout[3 * index + 2]
            self._before[node], self._after[node] = node - 1, node + 1
            self._bin[node + 1], self._after[node + 1] = BUSY, node + 2
            self._bin[node] = self._bin_of(self._size[node])
            self._link(node, END)

    def take(self, size: int, slot: int) -> int:
        """Return the node that `Allocator.take` would give for a rounded size."""
        node = self._search(self._bin_of(size), size, 0)
        if node == END:
            return END
        while self._expandable and self._reach(self._larger[node]) < self._reach(node):
            node = self._larger[node]
        is_oversized = size >= self._max_split
        if self._size[node] >= (size + self._max_waste if is_oversized else self._max_split):
            return END
        self._remove(node)
        spare = self._size[node] - size
        if spare >= self._min_spare and (self._expandable or not is_oversized):
            rest = self._new_node()
            self._size[node], self._size[rest] = size, spare
            self._address[rest] = self._address[node] + size
            self._join(rest, self._after[node])
            self._join(node, rest)
            self._add(rest)
        self._bin[node], self._slot[node] = BUSY, slot
        return node

    def give(self, node: int) -> None:
        other = self._before[node]
        if self._bin[other] != BUSY:
            self._address[node] = self._address[other]
            self._join(self._before[other], node)
            self._absorb(node, other)
        other = self._after[node]
        if self._bin[other] != BUSY:
            self._join(node, self._after[other])
            self._absorb(node, other)
        self._add(node)

    def commit(
        self, allocator: core.Allocator, cache: core.CachedBlocks, slots: list[blocks.Block | None]
    ) -> int:
        """Take the nodes that are still busy from the allocator, into `slots`. Return how many."""
        taken, free_blocks = 0, cache.blocks
        for index in range(len(free_blocks)):
            free, wall = free_blocks[index], WALL + 2 * index
            node = self._after[wall]
            while node != wall + 2:
                if self._bin[node] == BUSY:
                    block = allocator.take_part(free, self._address[node], self._size[node])
                    slots[self._slot[node]], free = block, block.after
                    taken += 1
                node = self._after[node]
        return taken

    def _reach(self, node: int) -> int:
        return self._size[node] + self._unmapped[self._after[node]]

    def _bin_of(self, size: int) -> int:
        return BIN_OF[min(size >> self._shift, MAX_UNITS)]

    def _search(self, bin: int, size: int, address: int) -> int:
        """Return the first free node that does not sort before (size, address)."""
        above = self._filled >> bin
        node = self._firsts[bin + EXPONENT_OF[(above & -above) % 67]]
        while self._size[node] < size or (
            self._size[node] == size and self._address[node] < address
        ):
            node = self._larger[node]
        return node

    def _add(self, node: int) -> None:
        bin = self._bin[node] = self._bin_of(self._size[node])
        self._link(node, self._search(bin, self._size[node], self._address[node]))

    def _link(self, node: int, larger: int) -> None:
        smaller, bin = self._smaller[larger], self._bin[node]
        self._smaller[node], self._larger[node] = smaller, larger
        self._larger[smaller] = self._smaller[larger] = node
        if self._bin[smaller] != bin:
            self._firsts[bin] = node
            self._filled |= ONE << bin

    def _remove(self, node: int) -> None:
        smaller, larger, bin = self._smaller[node], self._larger[node], self._bin[node]
        self._larger[smaller], self._smaller[larger] = larger, smaller
        if self._bin[smaller] != bin:
            self._firsts[bin] = larger
            if self._bin[larger] != bin:
                self._filled ^= ONE << bin

    def _join(self, node: int, after: int) -> None:
        self._after[node], self._before[after] = after, node

    def _absorb(self, node: int, other: int) -> None:
        self._remove(other)
        self._size[node] += self._size[other]
        self._after[other], self._spare = self._spare, other

    def _new_node(self) -> int:
        node = self._spare
        if node == END:
            node, self._used = self._used, self._used + 1
            self._unmapped[node] = 0
        else:
            self._spare = self._after[node]
        return node


class CacheCopy:
    """Copies of the two pools of the default stream, on which to play a self-contained span."""

    def __init__(self) -> None:
        self.small, self.large = PoolCopy(True), PoolCopy(False)
        self.block_sizes, self._nodes = _numbers("q", []), _numbers("i", [])  # by slot

    def play(self, rows: compiled_trace.Code, rounded: compiled_trace.Sizes, slots: int) -> int:
        """Return how far the allocated memory rises, or -1 if some request is not served."""
        if len(self._nodes) < slots:
            self.block_sizes, self._nodes = _numbers("q", [0], slots), _numbers("i", [0], slots)
        # Cython types only locals, so everything that the loop reads is copied into one.
        code, sizes, block_sizes, nodes = rows, rounded, self.block_sizes, self._nodes
        small, large = self.small, self.large
        level = rise = 0
        for row in range(len(code) // WIDTH):
            at = row * WIDTH
            slot = code[at + 1]
            if code[at] == ALLOCATE_SLOT:
                size = sizes[code[at + 3]]
                if size > MAX_SMALL:
                    node = large.take(size, slot)
                    size = large._size[node]
                else:
                    node = small.take(size, slot) if size else WALL
                if node == END:
                    return -1
                nodes[slot], block_sizes[slot] = node, size
                level += size
                rise = max(rise, level)
            else:
                level -= block_sizes[slot]
                if block_sizes[slot] > MAX_SMALL:
                    large.give(nodes[slot])
                elif block_sizes[slot]:
                    small.give(nodes[slot])
        return rise
