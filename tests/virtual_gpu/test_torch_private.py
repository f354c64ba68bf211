"""Fails when one of the private parts of PyTorch that the virtual GPU relies on has moved."""

import torch

from oomcast.agent.virtual_gpu import torch_private

aten = torch.ops.aten


def test_an_attribute_on_a_storage_lives_as_long_as_any_tensor_on_it():
    tensor = torch.ones(4)
    torch_private.storage_of(tensor).mark = 7
    view = tensor[1:]
    del tensor
    assert torch_private.storage_of(view).mark == 7 and torch_private.is_view(view)


def test_a_storage_can_be_laid_over_any_address():
    backing = torch.arange(4, dtype=torch.uint8)
    storage = torch_private.storage_at(backing.data_ptr(), 4)
    assert storage.tolist() == [0, 1, 2, 3]


def test_owners_counts_the_tensors_on_a_storage():
    tensor = torch.ones(4)
    before = torch_private.owners(tensor)[1]
    alias = tensor.detach()
    assert torch_private.owners(alias)[1] == before + 1


def test_the_dispatcher_says_which_kernels_an_op_has():
    assert torch_private.has_kernel(aten.linear.default, "AutocastCUDA")
    assert not torch_private.has_kernel(aten.add.Tensor, "AutocastCUDA")


def test_a_composite_is_decomposed_as_in_a_real_run():
    tensor = torch.ones(4)
    assert torch_private.decompose(aten.dropout.default, tensor, 0.0, True) is tensor


def test_kernels_registered_from_python_are_found():
    library = torch.library.Library("oomcast_test", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    op = torch.ops.oomcast_test.twice.default
    assert torch_private.python_kernel(op) is None
    library.impl("twice", lambda x: x * 2, "CUDA")
    assert torch_private.python_kernel(op)(torch.ones(())) == 2
