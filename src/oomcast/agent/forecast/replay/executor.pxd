cimport cython

from oomcast.common.allocator.blocks cimport Block
from oomcast.common.allocator.core cimport Allocator

cdef long long MALLOC, RELEASE, RECORD_STREAM_USE, RELEASE_CARRIED, RECORD_CARRIED_STREAM_USE, WIDTH


@cython.final
cdef class TraceExecutor:
    cdef public list allocators, kept, caps, dropped
    cdef public object granted
    cdef public Py_ssize_t row
    cdef object _call, _compiled
    cdef list _slots

    @cython.locals(
        code=cython.longlong[::1], sizes=cython.longlong[::1], granted=cython.longlong[::1],
        slots=list, allocators=list, allocator=Allocator, taken=Block, block=Block,
        at=Py_ssize_t, end=Py_ssize_t, action=cython.longlong, slot=Py_ssize_t,
    )
    cpdef run(self, column_sizes)
    @cython.locals(slot=Py_ssize_t, key=Py_ssize_t, allocations=list)
    cpdef unload(self)
    @cython.locals(queue=list, block=Block, allocator=Allocator)
    cdef _drop(self, Py_ssize_t row, Py_ssize_t key, long long older, long long newer)
