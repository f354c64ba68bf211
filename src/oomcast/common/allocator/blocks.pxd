cimport cython


@cython.final
cdef class Block:
    cdef public Pool pool
    cdef public Block before, after
    cdef public long long address, size, cached_at
    cdef public Py_ssize_t place
    cdef public bint busy, mapped, expandable, shared


@cython.final
cdef class Pool:
    cdef public long long stream
    cdef public bint small
    cdef public list blocks, unmapped
    cdef Block _spare

    @cython.locals(blocks=list, low=Py_ssize_t, high=Py_ssize_t, middle=Py_ssize_t, block=Block)
    cdef Py_ssize_t search(self, long long size, long long address) except -1
    cdef add(self, Block block)
    @cython.locals(place=Py_ssize_t)
    cdef remove(self, Block block)
    @cython.locals(rest=Block)
    cdef Block split(self, Block block, long long size)
    @cython.locals(other=Block)
    cdef merge(self, Block block)
    cdef _withdraw(self, Block block)
