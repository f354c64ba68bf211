cimport cython

from oomcast.common.allocator.blocks cimport Block
from oomcast.common.allocator.core cimport Allocator

cdef long long ALLOCATE_SLOT, FREE_SLOT, RECORD_SLOT_STREAM
cdef long long FREE_SURVIVOR, RECORD_SURVIVOR_STREAM, WIDTH


@cython.final
cdef class TraceExecutor:
    cdef public list allocators, survivors, caps, slots, freed_survivors
    cdef public object block_sizes
    cdef public Py_ssize_t row
    cdef object _call, _compiled

    @cython.locals(
        code=cython.int[::1], sizes=cython.longlong[::1], block_sizes=cython.longlong[::1],
        slots=list, allocators=list, allocator=Allocator, taken=Block, block=Block,
        at=Py_ssize_t, end=Py_ssize_t, action=cython.longlong, slot=Py_ssize_t,
    )
    cpdef run(self, column_sizes)
    @cython.locals(slot=Py_ssize_t, key=Py_ssize_t, allocations=list, queue=list, block=Block)
    cpdef unload(self)
    @cython.locals(queue=list, block=Block, allocator=Allocator)
    cdef _free_survivors(self, Py_ssize_t row, Py_ssize_t key, long long older, long long newer)
