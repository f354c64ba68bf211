"""Sets up the caching allocator, at the moment when CUDA starts."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.guard import torch_private
from oomcast.agent.guard.session import GuardLog, GuardSession
from oomcast.common.capture.request import Request
from oomcast.common.messages.text import text

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def install(request: Request, session: GuardSession) -> None:
    chosen: list[bool] = []

    def note_choice(original: Any, *args: Any, **kwargs: Any) -> Any:
        chosen.append(True)
        return original(*args, **kwargs)

    def expand() -> None:
        # vLLM's own pools, and platforms other than CUDA on Linux, cannot use them.
        usable = sys.platform == "linux" and not torch.version.hip and "vllm" not in sys.modules
        if usable and not chosen and not any(map(os.environ.get, _VARIABLES)):
            with contextlib.suppress(RuntimeError):  # an error here would fail CUDA's start
                torch_private.configure_allocator("expandable_segments:True")
                GuardLog(session).once("expandable", text("guard.expandable"))

    def cap() -> None:
        for device in range(torch.cuda.device_count()):
            total = torch.cuda.get_device_properties(device).total_memory
            fraction = min(1.0, (request.memory_limit or total) / total)
            torch.cuda.set_per_process_memory_fraction(fraction, device)

    if not session.watch_only:
        for owner, name in torch_private.allocator_setters():
            patching.wrap(owner, name)(note_choice)
        torch_private.when_cuda_starts(expand)
    if request.memory_limit and request.gpu_spec is None:
        torch_private.when_cuda_starts(cap)
