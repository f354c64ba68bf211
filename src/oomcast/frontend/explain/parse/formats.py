"""Tables of how failures are worded. All text is in lower case with no spaces, as it is matched."""

from __future__ import annotations

from typing import NamedTuple

# What a size means, from the words before it, or else from those after it. The wordings are those
# of c10/cuda/CUDACachingAllocator.cpp from torch 1.0 on, which HIP, NPU and XPU copy, of
# CUDAMallocAsyncAllocator.cpp, MPSAllocator.mm and c10/core/impl/alloc_cpu.cpp.
BEFORE = (
    ("toallocate", "requested"),
    ("requested:", "requested"),
    ("capacityof", "capacity"),
    ("capactyof", "capacity"),  # torch 2.1
    ("devicelimit:", "capacity"),
    ("maxallowed:", "capacity"),
    ("ofwhich", "free"),
    ("(accordingtocuda):", "free"),
    ("oftheallocatedmemory", "allocated"),
    ("currentlyallocated:", "allocated"),
    ("mpsallocated:", "allocated"),
    ("otherallocations:", "driver"),
    ("thisprocesshas", "own"),
    ("memoryfraction):", "allowed"),
)
AFTER = (
    ("totalcapac", "capacity"),
    ("alreadyalloc", "allocated"),
    ("isallocatedby", "allocated"),
    ("free;", "free"),
    ("free)", "free"),
    ("isfree", "free"),
    ("reservedintotal", "reserved"),
    ("cached)", "idle"),  # early torch 1.x counts only the unused part
    ("isreservedbypytorch", "idle"),
    ("allowed;", "allowed"),
)
BACKENDS = (
    ("mps", ("mpsbackend", "mpsallocated")),
    ("cpu", ("cpuallocator", "youtriedto", "torch:notenough")),
    ("hip", ("hipoutof", "hiperror", "[hip]")),
    ("npu", ("npuoutof", "(npu")),
    ("xpu", ("xpuoutof",)),
)

# A failure of a later tier is reported only when there is none of an earlier one, since ranks are
# killed and time out after another has failed. FAULT is the exception: it is always reported.
ALLOCATION, FAULT, AFTERMATH, MENTION, OTHER = range(5)


class Format(NamedTuple):
    """One kind of failure that comes with no figures, and the words that give it away."""

    kind: str  # also the name of its sentence in messages/clues.py
    tier: int
    backend: str | None
    patterns: str  # separated by white space


# Failures that come with no figures.
FORMATS = (
    Format("absurd", ALLOCATION, "cuda", "allocatemorethan1eb"),
    Format("nccl", ALLOCATION, "cuda", """
        failure'outofmemory failure2'outofmemory failedtocudacalloc failedtocudamalloc"""),
    Format("driver", ALLOCATION, "hip", """
        hiperror:outofmemory hiperroroutofmemory [hip]:outofmemory"""),
    Format("driver", ALLOCATION, "xpu", "error_out_of_device_memory"),
    Format("driver", ALLOCATION, "cuda", """
        cudaerror:outofmemory error(2):outofmemory drivererror:outofmemory [cuda]:outofmemory
        cudaerrormemoryallocation cuda_error_out_of_memory error2:outofmemory
        erroroutofmemoryatline outofmemoryerror:allocationondevice"""),
    Format("library", ALLOCATION, "cuda", "_status_alloc_failed"),
    Format("host", ALLOCATION, "cpu", """
        arraymemoryerror cannotallocatememory std::bad_alloc pagingfileistoosmall 页面文件太小"""),
    Format("dispatched", ALLOCATION, None, """
        modulesaredispatchedonthecpuorthedisk noavailablememoryforthecacheblocks"""),
    Format("occupied", ALLOCATION, None, "onstartupislessthandesiredgpumemory"),
    Format("assertion", FAULT, None, """
        device-sideasserttriggered srcindex<srcselectdimsize t<n_classes"""),
    Format("illegal", FAULT, None, """
        illegalmemoryaccess misalignedaddress illegalinstruction unspecifiedlaunchfailure
        memoryaccessfault"""),
    Format("kernel_limit", FAULT, None, """
        outofresource:sharedmemory invalidconfigurationargument nokernelimageisavailable"""),
    Format("shared_memory", FAULT, None, """
        insufficientsharedmemory outofsharedmemory signal:buserror exitcode:-7 (sigbus)
        returncode=-7"""),
    Format("oom_killer", AFTERMATH, None, """
        oom-kill oom_kill oomkilled outofmemory:kill noderunninglowonmemory
        exceededjobmemorylimit usingallavailableram"""),
    Format("killed", AFTERMATH, None, """
        exitcode:-9 exitcode-9 exitcode=-9 returncode=-9 returncode:-9 returncode-9 withcode-9
        code137 code:137 code=137 status137 exited(137) signal9( signals.sigkill
        withsignalsigkill bysignal:killed bysignal9 bysigkill receivedsigkill 已杀死"""),
    Format("workspace", AFTERMATH, None, """
        cublas_status_not_initialized cudnn_status_not_initialized cudnn_status_internal_error
        unabletofindavalidcudnnalgorithm unabletofindanengine"""),
    Format("library_fault", AFTERMATH, None, """
        _status_execution_failed _status_not_supported _status_invalid_value"""),
    Format("timeout", AFTERMATH, None, """
        collectiveoperationtimeout sockettimeout beforetimingout launchtimedout"""),
    Format("signal", AFTERMATH, None, "segmentationfault exitcode:-11 (sigsegv) returncode=-11"),
    Format("mention", MENTION, "hip", "hipoutofmemory"),
    Format("mention", MENTION, "npu", "npuoutofmemory"),
    Format("mention", MENTION, "xpu", "xpuoutofmemory"),
    Format("mention", MENTION, "mps", "mpsbackendoutofmemory"),
    Format("mention", MENTION, "cuda", """
        cudaoutofmemory outofmemoryerror cudaoom oomwhenallocating resource_exhausted:outofmemory
        outofmemoryerrorongpu 显存不足 爆显存 显存溢出"""),
)  # fmt: skip
