cimport cython

from oomcast.common.allocator.blocks cimport Block, Pool

cdef long long MIN_BLOCK, SMALL_REQUEST, SMALL_SEGMENT, MEDIUM_REQUEST


@cython.final
cdef class Allocator:
    cdef public long long capacity, allocated, reserved, peak_allocated, peak_reserved
    cdef public long long retries, overdrafts
    cdef public bint streams_keep_up, overdraw
    cdef public object settings, limit
    cdef object _addresses
    cdef Pool _small, _large, _uncached
    cdef dict _pools, _handles
    cdef list _waiting
    cdef long long _searches, _ranges, _max_split, _max_waste, _large_segment
    cdef bint _expandable, _rounds_to_divisions

    @cython.locals(pool=Pool, block=Block, spare=cython.longlong)
    cpdef Block take(self, long long size, long long stream)
    cpdef give(self, Block block)
    cpdef share(self, Block block, long long stream)
    @cython.locals(pool=Pool, block=Block)
    cpdef empty_cache(self)
    @cython.locals(
        pool=Pool, blocks=list, block=Block, numbers=cython.longlong[::1], index=Py_ssize_t
    )
    cpdef cached_blocks(self, bint small)
    @cython.locals(pool=Pool, block=Block)
    cdef Block take_part(self, Block free, long long address, long long size)
    @cython.locals(step=cython.longlong, power=cython.longlong, divisions=cython.longlong)
    cdef long long _round(self, long long size)
    cdef Pool _side_pool(self, long long stream, bint small)
    cdef void _cache(self, Block block) noexcept
    cdef void _recycle(self, Block block) noexcept
    @cython.locals(block=Block, end=Block)
    cdef Block _reuse(self, Pool pool, long long size)
    cdef _release(self, Block block)
    @cython.locals(block=Block)
    cdef _release_oversized(self, Pool pool, long long size)
    @cython.locals(pool=Pool, block=Block)
    cdef _collect_garbage(self, long long threshold)
    @cython.locals(block=Block, hole=Block)
    cdef Block _expand(self, Pool pool, long long size, bint forced)
    @cython.locals(block=Block, start=Block)
    cdef Block _lowest_room(self, Pool pool, long long size, long long page)
    @cython.locals(pool=Pool, head=Block)
    cdef _unmap(self, Block block)


cdef long long _expandable_size(Block block)
