"""Branches on the shapes and devices of computed tensors, which must not end a trace."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.helpers import Net, agree, fused_calls, twins

pytestmark = pytest.mark.usefixtures("reference")


def _second_row(m, x):
    _, second = m.pairs
    return x[second]


@pytest.mark.parametrize(
    "compute",
    [
        lambda m, x: x @ m.a.weight[:5].T,
        lambda m, x: x.t(),
        lambda m, x: x[m.pairs[:, 1:]],
        lambda m, x: (lambda first, _: x[first])(*m.pairs),
        _second_row,
        lambda m, x: x[:, None].expand(-1, 3, -1),
        lambda m, x: torch.addcmul(m.stack[:, :1, 0, None], x, x),
        lambda m, x: x @ m.stack,
        lambda m, x: x[0] @ m.stack,
        lambda m, x: torch.baddbmm(m.stack[:, :1], x.expand(3, -1, -1), m.stack),
        lambda m, x: torch.einsum("ij, bjk -> bik", x, m.stack),
        lambda m, x: torch.einsum("bij,bjk->kbi", x[None], m.stack),
    ],
)
def test_a_branch_on_a_shape_follows_the_inputs(compute):
    def body(m, x, size):
        return m.b(m.a(x).relu()) if compute(m, x).shape == size else x

    model, plain = twins(Net(body, stack=nn.Parameter(torch.randn(3, 8, 5)), pairs=torch.randint(4, (2, 3))))
    for rows in (4, 6):
        agree(model, plain, x := torch.randn(rows, 8), tuple(compute(plain, x).shape))
        agree(model, plain, x, (rows, 7))
    assert fused_calls(model) == {("a", "b"): 2}


def test_a_mask_in_place_of_indices_is_noticed():
    model, plain = twins(Net(lambda m, x, pick: m.b(m.a(x).relu()) if len(x[pick]) == 3 else x))
    for pick in (torch.tensor([0, 1, 1]), torch.tensor([False, True, True])):
        agree(model, plain, torch.randn(3, 8), pick)
    assert fused_calls(model) == {("a", "b"): 1}


def test_a_branch_on_the_device_of_pointnets_result():
    def body(m, x):
        h = torch.max(F.relu(m.norm(m.up(x))), 2, keepdim=True)[0].view(-1, 8)
        y = m.b(m.a(h).relu())
        return y.cpu() if y.is_cuda else y

    model, plain = twins(Net(body, up=nn.Conv1d(3, 8, 1), norm=nn.BatchNorm1d(8)))
    agree(model, plain, torch.randn(4, 3, 7))
    assert fused_calls(model) == {("a", "b"): 1}
