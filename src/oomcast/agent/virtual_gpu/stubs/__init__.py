"""What each library needs in order to run on the virtual GPU. None is imported for its own sake."""

from __future__ import annotations

from oomcast.agent.virtual_gpu.stubs import (
    axolotl,
    bitsandbytes,
    flash_attn,
    hub,
    kernels,
    safetensors,
    transformers,
    triton,
    trl,
)

LIBRARIES = (
    safetensors,
    hub,
    transformers,
    bitsandbytes,
    flash_attn,
    kernels,
    triton,
    trl,
    axolotl,
)


def install() -> None:
    for library in LIBRARIES:
        library.install()
