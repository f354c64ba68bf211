cimport cython

cdef long long BINS_PER_DOUBLING, BINS


@cython.final
cdef class Block:
    cdef public Pool pool
    cdef public Block before, after, smaller, larger
    cdef public long long address, size, cached_at
    cdef public Py_ssize_t bin
    cdef public bint busy, mapped, expandable, shared


@cython.final
cdef class Pool:
    cdef public long long stream
    cdef public bint small
    cdef public list unmapped
    cdef public Block end
    cdef list _firsts
    cdef Block _spare

    @cython.locals(block=Block)
    cdef list blocks(self)
    cdef Block search(self, long long size, long long address)
    @cython.locals(firsts=list, block=Block)
    cdef Block _search_from(self, Py_ssize_t index, long long size, long long address)
    @cython.locals(smaller=Block, larger=Block)
    cdef void add(self, Block block) noexcept
    @cython.locals(smaller=Block, larger=Block)
    cdef void remove(self, Block block) noexcept
    @cython.locals(rest=Block)
    cdef Block split(self, Block block, long long size)
    @cython.locals(other=Block)
    cdef void merge(self, Block block) noexcept
    cdef void _withdraw(self, Block block) noexcept


@cython.locals(doublings=Py_ssize_t)
cdef Py_ssize_t _bin_of(long long size) noexcept
