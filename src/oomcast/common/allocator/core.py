"""This module makes the decisions of `c10/cuda/CUDACachingAllocator.cpp`, for one GPU.

It is plain Python. Where a C compiler exists, `core.pxd` gives it C types and it is compiled.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from oomcast.common.allocator.addresses import Addresses, DriverAddresses
from oomcast.common.allocator.blocks import Block, Pool
from oomcast.common.allocator.settings import INTERVALS, Settings

# PyTorch's own name for each of these is beside it.
MIN_BLOCK = 512  # kMinBlockSize: every request is rounded up to a multiple of this
SMALL_REQUEST = 2**20  # kSmallSize: requests up to this size have pools of their own
SMALL_SEGMENT = 2 * 2**20  # kSmallBuffer: the segment that is reserved for those
MEDIUM_REQUEST = 10 * 2**20  # kMinLargeAlloc: from here on, a segment is sized to its request
MAX_SMALL = SMALL_REQUEST  # for other modules, which cannot see the above once they are C variables

# In place of a stream, for memory that a library takes from the driver by itself, as vLLM does. No
# cached block serves it, the cache is not emptied for it, and it goes straight back when freed.
UNCACHED = -1
EXPANDABLE_RANGE = 2**50  # more than any job needs, so that a forecast can go past the limit


class OutOfMemory(Exception):
    """A request did not fit, even after the cache was emptied.

    `requested` is the size of the segment, which is what PyTorch's "Tried to allocate" shows.
    """

    def __init__(self, requested: int) -> None:
        super().__init__(requested)
        self.requested = requested


class CachedBlocks(NamedTuple):
    """The free blocks of one pool, in order, with the rules by which they are chosen and split."""

    blocks: list[Block]  # These change with the pool. The other fields do not.
    layout: array[int]  # each block's size, its address, and the unmapped space after it
    min_spare: int  # that is split off
    expandable: bool
    max_split: int
    max_waste: int

    def is_like(self, other: CachedBlocks | None) -> bool:
        return other is not None and self[1:] == other[1:]


class Allocator:
    """PyTorch's caching allocator for one GPU, with addresses and sizes but no real memory.

    `allocated` and `reserved` are what `torch.cuda.memory_allocated` and `memory_reserved` would
    report. `capacity` is what the GPU can give, and `limit` is a lower cap, such as a memory
    fraction. `malloc`, `free` and `record_stream` work with handles. `take`, `give` and `share` do
    the same with the blocks themselves, which is faster.

    A block that was used on another stream is reusable only after `synchronize`, unless
    `streams_keep_up` is set. With `overdraw` set, a request that fails is served all the same.
    """

    def __init__(
        self,
        settings: Settings,
        capacity: int,
        limit: int | None = None,
        addresses: Addresses | None = None,
    ) -> None:
        self.capacity = capacity
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.retries = 0  # times that the cache was emptied to serve a request
        self.streams_keep_up = self.overdraw = False
        self.overdrafts = 0  # requests that were served only because of `overdraw`
        self._addresses = addresses or DriverAddresses()
        self._small, self._large = Pool(0, True), Pool(0, False)
        self._uncached = Pool(UNCACHED, False)
        self._pools = {(0, False): self._large, (0, True): self._small}
        self._handles: dict[int, Block] = {}
        self._waiting: list[Block] = []  # freed, but perhaps still in use on another stream
        self._searches = 0  # of the large pools: the clock by which cached blocks age
        self._ranges = 0  # expandable segments that have been created
        self.set_limit(limit)
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self._expandable = settings.expandable_segments
        self._max_split = settings.max_split_size
        self._max_waste = settings.max_non_split_rounding
        self._large_segment = settings.large_segment_size
        self._rounds_to_divisions = max(settings.roundup_power2_divisions) > 1

    def set_limit(self, limit: int | None) -> None:
        self.limit = limit

    def reset_peaks(self) -> None:
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def malloc(self, size: int, stream: int = 0) -> int:
        """Allocate `size` bytes, and return a handle, which is the block's address."""
        block = self.take(size, stream)
        self._handles[block.address] = block
        return block.address

    def free(self, handle: int) -> None:
        self.give(self._handles.pop(handle))

    def record_stream(self, handle: int, stream: int) -> None:
        self.share(self._handles[handle], stream)

    def synchronize(self, except_last: int = 0) -> None:
        """Make the freed blocks that were waiting for other streams reusable.

        Waiting for a CUDA event does not cover the `except_last` blocks that were freed after it.
        """
        done = max(len(self._waiting) - except_last, 0)
        for block in self._waiting[:done]:
            self._recycle(block)
        del self._waiting[:done]

    def empty_cache(self) -> None:
        """Give every wholly unused segment and every unused expandable page back to the driver."""
        self.synchronize()
        for pool in self._pools.values():
            for block in pool.blocks():
                if block.expandable:
                    self._unmap(block)
                elif block.before is None and block.after is None:
                    self._release(block)

    def take(self, size: int, stream: int) -> Block:
        """Allocate `size` bytes, and return the block. Raise `OutOfMemory` if they do not fit."""
        size = self._round(size)
        if stream == 0:
            pool = self._small if size <= SMALL_REQUEST else self._large
        elif stream == UNCACHED:
            return self._take_uncached(size)
        else:
            pool = self._side_pool(stream, size <= SMALL_REQUEST)
        block = self._reuse(pool, size)
        if block is None:
            block = self._grow(pool, size)
        spare = block.size - size
        if pool.small or self._expandable:
            if spare >= MIN_BLOCK:
                self._cache(pool.split(block, size))
        elif spare > SMALL_REQUEST and size < self._max_split:
            self._cache(pool.split(block, size))
        block.busy = True
        self.allocated += block.size
        if self.allocated > self.peak_allocated:
            self.peak_allocated = self.allocated
        return block

    def give(self, block: Block) -> None:
        """Free a block into the cache."""
        self.allocated -= block.size
        if block.pool is self._uncached:
            self.reserved -= block.size
        elif block.shared and not self.streams_keep_up:
            self._waiting.append(block)
        else:
            self._recycle(block)

    def share(self, block: Block, stream: int) -> None:
        """Note that `stream` has used this block, as `Tensor.record_stream` does."""
        if stream != block.pool.stream:
            block.shared = True

    def segment_size(self, size: int) -> int:
        """Return the size of the segment that a request reserves if no cached block serves it."""
        size = self._round(size)
        if size <= SMALL_REQUEST:
            return SMALL_SEGMENT
        if size < MEDIUM_REQUEST:
            return self._large_segment
        return (size + SMALL_SEGMENT - 1) // SMALL_SEGMENT * SMALL_SEGMENT

    @property
    def is_best_fit(self) -> bool:
        """Whether `cached_blocks` says all that decides a request, or that a request changes.

        The garbage collector also goes by when each block was last used.
        """
        has_stale_ranges = self._ranges > 0 and not self._expandable
        return not (has_stale_ranges or self.settings.garbage_collection_threshold)

    def rounded(self, sizes: Iterable[int]) -> array[int]:
        """Round each of these requests up, as `take` does. A size of 0 stays so."""
        return array("q", [size and self._round(size) for size in sizes])

    def cached_blocks(self, small: bool) -> CachedBlocks:
        """Describe one of the default stream's pools."""
        pool = self._small if small else self._large
        blocks = pool.blocks()
        layout = numbers = array("q", [0]) * (3 * len(blocks))
        for index in range(len(blocks)):
            block = blocks[index]
            numbers[3 * index], numbers[3 * index + 1] = block.size, block.address
            numbers[3 * index + 2] = _expandable_size(block) - block.size
        min_spare = MIN_BLOCK if small or self._expandable else SMALL_REQUEST + 1
        rules = min_spare, self._expandable, self._max_split, self._max_waste
        return CachedBlocks(blocks, layout, *rules)

    def take_part(self, free: Block, address: int, size: int) -> Block:
        """Allocate these very bytes of a cached block. What is left on either side stays cached."""
        pool, block = free.pool, free
        pool.remove(free)
        if address > free.address:
            block = pool.split(free, address - free.address)
            self._cache(free)
        if block.size > size:
            self._cache(pool.split(block, size))
        block.busy = True
        self.allocated += size
        return block

    def _take_uncached(self, size: int) -> Block:
        over_limit = self.limit is not None and self.reserved + size > self.limit
        if over_limit or not self._charge(size, False):
            if not self.overdraw:
                raise OutOfMemory(size)
            self.overdrafts += 1
            self._charge(size, True)
        self.allocated += size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return Block(self._uncached, 0, size)

    def _round(self, size: int) -> int:
        """Round a request up to a multiple of 512 bytes, or as `roundup_power2_divisions` says."""
        step = MIN_BLOCK
        if self._rounds_to_divisions and size > MIN_BLOCK:
            power = 0
            while size >> (power + 1):
                power += 1
            table = self.settings.roundup_power2_divisions
            divisions = table[min(max(power - 20, 0), INTERVALS - 1)]
            if divisions > 1 and size > MIN_BLOCK * divisions:
                step = (step << (power - 9)) // divisions
        return max((size + step - 1) & -step, MIN_BLOCK)

    def _side_pool(self, stream: int, small: bool) -> Pool:
        if (stream, small) not in self._pools:
            self._pools[stream, small] = Pool(stream, small)
        return self._pools[stream, small]

    def _cache(self, block: Block) -> None:
        block.cached_at = self._searches
        block.pool.add(block)

    def _recycle(self, block: Block) -> None:
        """Merge a freed block with its free neighbours, and put it in its pool."""
        block.busy = block.shared = False
        block.pool.merge(block)
        self._cache(block)

    def _reuse(self, pool: Pool, size: int) -> Block | None:
        """Take the smallest cached block that holds `size`, unless `max_split_size` forbids it."""
        if not pool.small:
            self._searches += 1
        block, end = pool.search(size, 0), pool.end
        if block is end:
            return None
        if self._expandable:  # Prefer a hole inside a segment to its end, which can still grow.
            while _expandable_size(block.larger) < _expandable_size(block):
                block = block.larger
        elif self._ranges:  # the setting was turned off as the job ran
            while block.expandable:
                block = block.larger
            if block is end:
                return None
        if block.size >= (self._max_split if size < self._max_split else size + self._max_waste):
            return None
        pool.remove(block)
        return block

    def _grow(self, pool: Pool, size: int) -> Block:
        """Reserve new memory, releasing more and more of the cache until that succeeds."""
        if self.limit is not None and self.settings.garbage_collection_threshold:
            self._collect_garbage(int(self.settings.garbage_collection_threshold * self.limit))
        block = self._reserve(pool, size, False)
        if block is None and self._release_oversized(pool, size):
            block = self._reserve(pool, size, False)
        if block is None:
            self.empty_cache()
            self.retries += 1
            block = self._reserve(pool, size, False)
        if block is None and self.overdraw:
            self.overdrafts += 1
            block = self._reserve(pool, size, True)
        if block is None:
            raise OutOfMemory(self.segment_size(size))
        return block

    def _reserve(self, pool: Pool, size: int, forced: bool) -> Block | None:
        """Try to get memory from the driver. With `forced`, ignore the capacity and the limit."""
        segment = self.segment_size(size)
        if not forced and self.limit is not None and self.reserved + segment > self.limit:
            return None
        if self._expandable:
            return self._expand(pool, size, forced)
        if not self._charge(segment, forced):
            return None
        return Block(pool, self._addresses.take(segment), segment)

    def _charge(self, size: int, forced: bool) -> bool:
        """Count `size` more bytes as reserved, if the GPU has them."""
        if not forced and self.reserved + size > self.capacity:
            return False
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return True

    def _release(self, block: Block) -> None:
        block.pool.remove(block)
        self.reserved -= block.size
        self._addresses.give_back(block.address, block.size)

    def _release_oversized(self, pool: Pool, size: int) -> bool:
        """Release unused segments above `max_split_size`. Return whether that freed enough."""
        wanted = max(size, self._max_split)
        whole = []
        for block in pool.blocks():
            if block.size >= self._max_split and _is_segment(block):
                if block.size >= wanted:
                    self._release(block)
                    return True
                whole.append(block)
        while whole and wanted > 0:
            block = whole.pop()
            wanted -= block.size
            self._release(block)
        return wanted <= 0

    def _collect_garbage(self, threshold: int) -> None:
        """Release the older half of the unused segments, again and again, down to `threshold`."""
        idle = []
        for pool in self._pools.values():
            for block in pool.blocks():
                if not pool.small and _is_segment(block):
                    idle.append(block)
        while idle and self.reserved > threshold:
            total = 0
            for block in idle:
                total += block.cached_at
            count, younger = len(idle), []
            for block in idle:
                if block.cached_at * count <= total:
                    self._release(block)
                else:
                    younger.append(block)
            idle = younger

    def _expand(self, pool: Pool, size: int, forced: bool) -> Block | None:
        """Map pages into an expandable segment until it has a free block of `size` bytes."""
        page = SMALL_SEGMENT if pool.small else self._large_segment
        block = self._lowest_room(pool, size, page)
        while not block.mapped or block.size < size:
            missing = size - block.size if block.mapped else size
            hole = block.after if block.mapped else block
            pages = min((missing + page - 1) // page * page, hole.size)
            if not self._charge(pages, forced):
                return None
            pool.unmapped.remove(hole)
            if pages < hole.size:
                pool.unmapped.append(pool.split(hole, pages))
            hole.mapped = True
            self._recycle(hole)
            block = hole
        pool.remove(block)
        return block

    def _lowest_room(self, pool: Pool, size: int, page: int) -> Block:
        """Find the lowest stretch of free or unmapped space that holds `size` bytes."""
        if not pool.unmapped:
            self._ranges += 1
            start = Block(pool, self._ranges * 2 * (EXPANDABLE_RANGE // page * page), 0)
            start.size, start.mapped, start.expandable = EXPANDABLE_RANGE, False, True
            pool.unmapped.append(start)
        pool.unmapped.sort(key=_address)
        for start in pool.unmapped:
            if start.before is not None and not start.before.busy:
                start = start.before
            block, room = start, 0
            while block is not None and not block.busy and room < size:
                room += block.size
                block = block.after
            if room >= size:
                return start
        raise OutOfMemory(size)

    def _unmap(self, block: Block) -> None:
        """Give the whole pages within a free block of an expandable segment back to the driver."""
        pool = block.pool
        page = SMALL_SEGMENT if pool.small else self._large_segment
        start = (block.address + page - 1) // page * page
        end = (block.address + block.size) // page * page
        if start >= end:
            return
        pool.remove(block)
        if start > block.address:
            head, block = block, pool.split(block, start - block.address)
            self._cache(head)
        if block.size > end - start:
            self._cache(pool.split(block, end - start))
        self.reserved -= block.size
        block.mapped = False
        pool.merge(block)
        pool.unmapped.append(block)


def _expandable_size(block: Block) -> int:
    """Return a block's size, plus the unmapped space after it that it could grow into."""
    if block.after is not None and not block.after.mapped:
        return int(block.size + block.after.size)
    return block.size


def _is_segment(block: Block) -> bool:
    """Whether a block is a whole ordinary segment, and so can be released."""
    return block.before is None and block.after is None and not block.expandable


def _address(block: Block) -> int:
    return block.address
