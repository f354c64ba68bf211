cimport cython

from oomcast.common.allocator.blocks cimport Block
from oomcast.common.allocator.core cimport Allocator

ctypedef long long int64

cdef int64 ALLOCATE_SLOT, WIDTH, MAX_SMALL, END, WALL, BUSY, END_BIN, ONE, MAX_UNITS
cdef unsigned char[::1] BIN_OF, EXPONENT_OF


@cython.final
cdef class PoolCopy:
    cdef int64[::1] _size, _address, _unmapped
    cdef int[::1] _bin, _before, _after, _smaller, _larger, _slot, _firsts
    cdef int64 _shift, _min_spare, _max_split, _max_waste, _used, _filled, _spare
    cdef bint _expandable

    @cython.locals(layout=int64[::1], index=int64, node=int64)
    cpdef load(self, cache, int64 requests)
    @cython.locals(node=int64, spare=int64, rest=int64, is_oversized=bint)
    cdef inline int64 take(self, int64 size, int64 slot) noexcept
    @cython.locals(other=int64)
    cdef inline void give(self, int64 node) noexcept
    @cython.locals(
        taken=int64, free_blocks=list, index=int64, free=Block, block=Block, wall=int64, node=int64
    )
    cpdef int64 commit(self, Allocator allocator, cache, list slots)
    cdef inline int64 _reach(self, int64 node) noexcept
    cdef inline int64 _bin_of(self, int64 size) noexcept
    @cython.locals(above=cython.ulonglong, node=int64)
    cdef inline int64 _search(self, int64 bin, int64 size, int64 address) noexcept
    @cython.locals(bin=int64)
    cdef inline void _add(self, int64 node) noexcept
    @cython.locals(smaller=int64, bin=int64)
    cdef inline void _link(self, int64 node, int64 larger) noexcept
    @cython.locals(smaller=int64, larger=int64, bin=int64)
    cdef inline void _remove(self, int64 node) noexcept
    cdef inline void _join(self, int64 node, int64 after) noexcept
    cdef inline void _absorb(self, int64 node, int64 other) noexcept
    @cython.locals(node=int64)
    cdef inline int64 _new_node(self) noexcept


@cython.final
cdef class CacheCopy:
    cdef public PoolCopy small, large
    cdef public object block_sizes
    cdef object _nodes

    @cython.locals(
        code=cython.int[::1], sizes=int64[::1], block_sizes=int64[::1], nodes=cython.int[::1],
        small=PoolCopy, large=PoolCopy, level=int64, rise=int64, at=Py_ssize_t,
        row=Py_ssize_t, slot=int64, size=int64, node=int64,
    )
    cpdef int64 play(self, rows, rounded, int64 slots)
