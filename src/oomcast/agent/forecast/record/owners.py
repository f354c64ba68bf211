"""Says whose each allocation on the virtual GPU is: which module made it, and what kind it is."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping

import torch

from oomcast.agent import patching
from oomcast.agent.observe.steps import Listener, tracker
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.journal import Allocation, Journal
from oomcast.agent.virtual_gpu.stubs.transformers import loaded
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.thread_state import tls
from oomcast.common.terms import Kind

# What sharding libraries allocate for themselves. Each row has a part of the path of the file that
# allocates, the phase ("" for any), and the kind of memory that it then is.
BY_SITE: tuple[tuple[str, str, Kind], ...] = (
    ("/zero/partition", "", "weights"),
    ("/zero/utils.py", "setup", "weights"),
    ("/torch/distributed/utils.py", "", "weights"),
    ("/_fsdp_param.py", "", "weights"),
    ("/distributed/fsdp/", "forward", "weights"),
    ("/distributed/fsdp/", "backward", "gradients"),
    ("/runtime/zero/", "backward", "gradients"),
    ("/runtime/zero/", "setup", "optimizer"),
)
BY_PHASE: dict[str, Kind] = {"setup": "weights", "optimizer": "optimizer", "checkpoint": "buffers"}
MIN_SCORES_LENGTH = 16  # A smaller square is not taken for attention scores.


class ModelRegistry(Listener):
    """The job's models and optimizers, from which weights, gradients and state are labelled.

    A root is a module that the job has called from outside any other. The registry also notes each
    model's vocabulary and width, by which logits and attention scores are recognised.
    """

    def __init__(self) -> None:
        self.roots: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self.recomputed = False  # a module has run during backward
        # Whether a softmax was taken of a matrix of attention scores. None before any span.
        self.built_scores: bool | None = None
        self.autocast: torch.dtype | None = None  # the type that autocast was first seen to use
        self.vocabularies: set[int] = set()
        self.widths: set[int] = set()
        self.feature_maps: set[tuple[int, ...]] = set()  # each convolution's height and width
        self.on_new_root: list[Callable[[torch.nn.Module], None]] = []
        # By a module's id, a function that is given its calls: `around(original, module, ...)`.
        self.around: dict[int, Callable[..., object]] = {}
        self._names: dict[int, str] = {}
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def install(self, journal: Journal) -> None:
        """Keep `journal.module` at the name of the module that is running."""
        tracker().listeners.insert(0, self)  # so that labels come before anything reads them
        call, names, around = torch.nn.Module._call_impl, self._names, self.around

        def call_named(module: torch.nn.Module, *args: object, **kwargs: object) -> object:
            outer = journal.module
            if tls.backward:
                self.recomputed = True
            elif not outer and module not in self.roots:
                self._register(module)
            elif self.autocast is None and torch.is_autocast_enabled():
                from oomcast.agent.virtual_gpu.kernels.autocast import dtype

                self.autocast = dtype()
            journal.module = names.get(id(module)) or outer or type(module).__name__
            try:
                if id(module) in around:
                    return around[id(module)](call, module, *args, **kwargs)
                return call(module, *args, **kwargs)
            finally:
                journal.module = outer

        patching.replace(torch.nn.Module, "_call_impl", call_named)

    def _register(self, root: torch.nn.Module) -> None:
        self.roots.add(root)
        for name, module in root.named_modules():
            if name:
                self._names[id(module)] = name
            if isinstance(module, torch.nn.Embedding) and "pos" not in name.rpartition(".")[2]:
                self.widths.add(module.embedding_dim)
                if module.num_embeddings > module.embedding_dim:
                    self.vocabularies.add(module.num_embeddings)
            elif name.endswith("lm_head") and hasattr(module, "out_features"):
                self.vocabularies.add(module.out_features)
        self.vocabularies -= self.widths
        self.label()
        for callback in self.on_new_root:
            callback(root)

    def look_at(self, allocations: Iterable[Allocation]) -> None:
        """Note whether a span has built attention scores, and the sizes of its feature maps."""
        self.built_scores = bool(self.built_scores)
        for made in allocations:
            if made.op in ("_softmax", "_safe_softmax") and len(made.shape) > 2:
                queries, keys = made.shape[-2:]  # Decoding has one query, and so builds no matrix.
                self.built_scores |= queries > 1 and keys not in self.vocabularies
            elif made.op == "convolution":
                self.feature_maps.add(made.shape[-2:])

    def known(self) -> list[torch.nn.Module]:
        """Every model that the job has called or loaded."""
        return [*self.roots, *loaded]

    def count(self) -> int:
        """The length of `known()`."""
        return len(self.roots) + len(loaded)

    def label(self) -> None:
        """Name the owner of every weight, gradient and optimizer state that is alive now."""
        with torch_private.without_function_mode():
            self._label()

    def _label(self) -> None:
        for optimizer in self._optimizers:
            held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            # The fp32 master copies keep this label.
            _mark([*held, *optimizer.state.values()], "optimizer")
            _mark((parameter.grad for parameter in held), "gradients")
        for model in self.known():
            for module in torch_private.modules_of(model):
                if module._buffers:
                    packed = hasattr(module, "qweight")
                    _mark(module._buffers.values(), "weights" if packed else "buffers")
                for parameter in module._parameters.values():
                    if parameter is None:
                        continue
                    state = getattr(parameter, "quant_state", None)
                    # The gradient goes first: in a skipped step it aliases the weight.
                    if parameter.is_leaf:
                        _mark([parameter.grad], "gradients")
                    _mark([parameter, getattr(state, "absmax", None)], "weights")

    def optimizer_began(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._optimizers:  # its first update may be the one that fails
            self._optimizers.add(optimizer)
            self.label()

    def optimizer_ended(self, optimizer: torch.optim.Optimizer) -> None:
        self.label()


def _mark(values: Iterable[object], kind: Kind) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            local = getattr(value, "_local_tensor", value)
            info = storage_info.peek(local) or storage_info.info_of(local)
            if info is not None and info.allocation is not None:
                info.allocation.kind = kind
        elif value is not None and isinstance(value, Mapping):
            _mark(value.values(), kind)


models = ModelRegistry()


def kind_of(allocation: Allocation) -> Kind:
    """What an allocation is for: by its label, or else by its origin and its shape."""
    if allocation.kind:
        return allocation.kind
    phase, shape = allocation.phase, allocation.shape
    file = allocation.site[0] if allocation.site else ""
    for part, when, kind in BY_SITE:
        if part in file and when in ("", phase):
            return kind
    if phase in BY_PHASE:
        return BY_PHASE[phase]
    if len(shape) > 1 and shape[-1] in models.vocabularies:
        return "logits"
    if len(shape) == 2 and shape[0] in models.vocabularies:  # the gradient of a tied embedding
        return "gradients" if phase == "backward" else "weights"
    return "attention" if _is_quadratic(allocation) else "activations"


def _is_quadratic(allocation: Allocation) -> bool:
    """Whether this is a matrix of attention scores, or a mask for one.

    A length can equal the model's width, and images are square too, so that shape is not enough.
    """
    shape = allocation.shape
    if allocation.op == "attention_mask":
        return True
    if len(shape) < 3 or shape[-1] < MIN_SCORES_LENGTH or allocation.op.endswith("_attention"):
        return False
    if len(shape) > 3 and "softmax" in allocation.op:
        return True
    square = shape[-1] == shape[-2] and shape[-2:] not in models.feature_maps
    return square and (len(shape) > 3 or shape[-1] not in models.widths or "bmm" in allocation.op)
