"""The quick test of parameters rests on a private class of torch's, which must stay as strict."""

import pytest
import torch
from torch import nn

from mlpfuse import private

CHANGES = {
    "type": lambda weight: weight.detach().requires_grad_(),
    "device": lambda weight: nn.Parameter(weight.to("meta")),
    "dtype": lambda weight: nn.Parameter(weight.half()),
    "shape": lambda weight: nn.Parameter(weight[:3]),
    "rank": lambda weight: nn.Parameter(weight[None]),
    "strides": lambda weight: nn.Parameter(weight.T),
    "requires_grad": lambda weight: nn.Parameter(weight, requires_grad=False),
    "sign": lambda weight: nn.Parameter(torch._neg_view(weight)),
    "layout": lambda weight: nn.Parameter(weight.to_sparse()),
}


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_any_change_that_a_kernel_depends_on_is_seen(device, change, grad_mode):
    bias, weight, other = (nn.Parameter(torch.randn(shape, device=device)) for shape in [4, (4, 4), (4, 4)])
    changed = CHANGES[change](weight)
    with grad_mode():
        alike = private.likeness_test([bias, weight])
        assert alike(bias, other) and not alike(bias, changed)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_tensor_of_the_same_type_is_told_apart(device):
    plain = torch.randn(2, 4, device=device)
    assert not private.likeness_test([plain])(torch.nested.nested_tensor(list(plain)))


def test_without_the_private_calls_nothing_is_alike_and_memory_is_still_found(device, monkeypatch):
    monkeypatch.setattr(private, "_guards", None)
    empty = private.allocator(device)((3, 5), (5, 1), torch.float16)
    assert (empty.shape, empty.dtype, empty.device.type) == ((3, 5), torch.float16, device.type)
    assert not private.likeness_test([empty])(empty)
