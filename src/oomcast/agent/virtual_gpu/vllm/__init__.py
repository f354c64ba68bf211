"""A stand-in for vLLM, which takes the memory that the real engine would, and invents its text.

vLLM cannot run on the virtual GPU, since it is mostly compiled kernels. But it sizes itself by a
few rules, so those are modelled.

- `package` answers `import vllm`, and `api` has the classes that trainers use.
- `engine` takes and gives back the memory. `budget` says how much, from the sizes in `model`.
- `clients` stands in for a trainer's connection to a server, and `server` for `vllm serve`.
- `unsloth` loads a model that shares its weights with the engine.
"""

from __future__ import annotations

import sys
from types import ModuleType

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.vllm import package

TRL_CLIENTS = ("trl.generation.vllm_client", "trl.extras.vllm_client")
SWIFT_CLIENTS = ("swift.rlhf_trainers.vllm_client", "swift.trainers.rlhf_trainer.vllm_client")


def install() -> None:
    """Call it before the job's first line, which may import vLLM before torch."""
    if package.is_wanted():
        sys.meta_path.insert(0, package.Vllm())
        patching.when_imported("unsloth_zoo.vllm_utils")(_patch_unsloth)
        patching.when_imported("uvicorn")(_refuse_to_listen)
    for name in (*TRL_CLIENTS, *SWIFT_CLIENTS):
        patching.when_imported(name)(_replace_client)


def _replace_client(module: ModuleType) -> None:
    from oomcast.agent.virtual_gpu.vllm import clients

    client = clients.TrlClient if module.__name__ in TRL_CLIENTS else clients.SwiftClient
    patching.replace(module, "VLLMClient", client)


def _refuse_to_listen(module: ModuleType) -> None:
    """Older releases of `trl vllm-serve` start a server of their own around the engine."""
    patching.wrap(module, "run")(lambda *_, **__: package.refuse("uvicorn.run"))


def _patch_unsloth(module: ModuleType) -> None:
    from oomcast.agent.virtual_gpu.vllm import unsloth

    unsloth.patch(module)
