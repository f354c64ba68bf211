"""Configures PyTorch's caching allocator: expandable segments, and the `--memory-limit`.

Both wait until CUDA starts. By then the script has had its chance to choose allocator settings
and visible GPUs of its own.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

import torch

from oomcast.agent import patching
from oomcast.agent.guard import torch_private
from oomcast.agent.guard.session import GuardLog, GuardSession, summarise
from oomcast.common import debug
from oomcast.common.allocator.settings import ignored_text, settings_text
from oomcast.common.capture.request import Request
from oomcast.common.messages.text import text


def install(request: Request, session: GuardSession) -> None:
    if not session.watch_only:
        _expand_unless_configured(session)
    # The virtual GPU applies the limit by itself.
    if (limit := request.memory_limit) and request.gpu_spec is None:
        torch_private.when_cuda_starts(lambda: _limit_every_gpu(limit))


def _expand_unless_configured(session: GuardSession) -> None:
    """Turn on expandable segments when CUDA starts, unless the job has settings of its own."""
    configured = False

    def note_configured(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        nonlocal configured
        configured = True
        return original(*args, **kwargs)

    def expand() -> None:
        # vLLM's own pools, and platforms other than CUDA on Linux, cannot use them.
        usable = sys.platform == "linux" and not torch.version.hip and "vllm" not in sys.modules
        if usable and not configured and not _has_settings():
            _use_expandable_segments(GuardLog(session))

    for owner, name in torch_private.allocator_setters():
        patching.wrap(owner, name)(note_configured)
    torch_private.when_cuda_starts(expand)


def _has_settings() -> bool:
    """Whether the environment configures the allocator, or asks for no expandable segments."""
    ignored = "".join(ignored_text(os.environ, torch.__version__).split())
    refuses = "expandable_segments:False" in ignored
    return refuses or bool(settings_text(os.environ, torch.__version__))


def _use_expandable_segments(log: GuardLog) -> None:
    try:
        torch_private.configure_allocator("expandable_segments:True")
    except Exception as error:  # Raised from here, it would stop CUDA from starting.
        debug.caught("turning on expandable segments", error)
        name = text("guard.name_expandable")
        log.once("refused", text("guard.refused", means=name, error=summarise(error)))
    else:
        log.once("expandable", text("guard.expandable"))


def _limit_every_gpu(limit: int) -> None:
    for device in range(torch.cuda.device_count()):
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)
