"""Walking and rebuilding the containers that hold tensors, with agent/pytree.py."""

import collections
import dataclasses
import gc
import weakref
from collections.abc import Mapping

import pytest
import torch
from transformers import BatchEncoding
from transformers.modeling_outputs import CausalLMOutput

from oomcast.agent import pytree
from oomcast.agent.guard import nested

Pair = collections.namedtuple("Pair", "x rest")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class Wrapper(Mapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


CONTAINERS = {
    "list": (lambda x: [x], lambda tree: tree[0]),
    "named tuple": (lambda x: Pair(x, "text"), lambda tree: tree.x),
    "dict": (lambda x: {"a": {"x": x}}, lambda tree: tree["a"]["x"]),
    "default dict": (lambda x: collections.defaultdict(list, x=x), lambda tree: tree["x"]),
    "dataclass": (Frozen, lambda tree: tree.x),
    "own mapping": (lambda x: Wrapper(x=x), lambda tree: tree["x"]),
    "batch encoding": (lambda x: BatchEncoding({"x": x}), lambda tree: tree.x),
    "model output by key": (lambda x: CausalLMOutput(logits=x), lambda tree: tree["logits"]),
    "model output by name": (lambda x: CausalLMOutput(logits=x), lambda tree: tree.logits),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_forecast_and_the_guard_see_the_same_tensors_and_leave_the_original(name):
    make, read = CONTAINERS[name]
    old, new = torch.zeros(2), torch.ones(2)
    tree = make(old)

    mapped = pytree.map_tensors(tree, lambda _: new)
    rebuilt = nested.rebuild(tree, [new if v is old else v for _, v in nested.leaves(tree)])

    assert [id(t) for t in (*pytree.tensors(tree), *nested.tensors(tree))] == [id(old)] * 2
    assert type(mapped) is type(rebuilt) is type(tree)
    assert read(mapped) is read(rebuilt) is new and read(tree) is old


def test_aliases_stay_aliases_and_a_cycle_ends():
    tensor = torch.zeros(1)
    tree = {"a": tensor, "b": [tensor]}
    tree["self"] = tree

    copy = pytree.map_tensors(tree, torch.clone)

    assert copy["a"] is copy["b"][0] is not tensor
    assert len(pytree.tensors(tree)) == 1


def test_an_unknown_object_is_refused_only_when_asked():
    tree = [object()]

    assert pytree.map_tensors(tree, torch.clone) == tree
    with pytest.raises(pytree.OpaqueError):
        pytree.map_tensors(tree, torch.clone, strict=True)


def test_the_guard_keeps_a_column_whole_and_can_drop_a_field():
    batch = {"names": ["a", "b"], "pair": (1, 2)}

    assert nested.leaves(batch) == [("names", ["a", "b"]), ("pair", 1), ("pair", 2)]
    assert nested.rebuild(batch, [nested.DROP, 3, 4]) == {"pair": (3, 4)}
    assert nested.rebuild(Frozen(torch.ones(1)), [nested.DROP]).x is None


def test_walking_keeps_no_tensor_alive():
    tree = {"x": [torch.zeros(1)]}
    reference = weakref.ref(tree["x"][0])
    gc.disable()
    try:
        pytree.map_tensors(tree, lambda tensor: tensor)
        nested.rebuild(tree, [value for _, value in nested.leaves(tree)])
        del tree
        assert reference() is None
    finally:
        gc.enable()
