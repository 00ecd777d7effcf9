"""Nothing recurses on the depth of a graph."""

import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.helpers import Net, fused_calls, mlp, twins

pytestmark = pytest.mark.usefixtures("reference")
COUNT = 120


def _sum(m, x):
    y = sum(part(x) for part in m.parts)
    return m.b(m.a(y if y.shape[0] > 1 else -y).relu())


def _reshaped_chain(m, x):
    for part in m.parts:
        x = part(x).tanh().view(1, -1, 8)
    return m.a(x) * x.shape[1]


def _computed_weight(m, x):
    weight = m.a.weight
    for _ in range(4 * COUNT):
        weight = weight * 0.5 + weight * 0.5
    return m.b(F.linear(x, weight).relu())


def _computed_size(m, x):
    size = len(x)
    for _ in range(4 * COUNT):
        size += 1
    return m.b(m.a(x if size > 5 else -x).relu())


@pytest.mark.parametrize("body", [_sum, _reshaped_chain, _computed_weight, _computed_size])
def test_a_graph_deeper_than_the_recursion_limit_is_fused(body):
    model, plain = twins(Net(body, parts=nn.ModuleList(mlp(8, 8, 8) for _ in range(COUNT))))
    x, limit = torch.randn(3, 8), sys.getrecursionlimit()
    twins(mlp())[0](x)  # Imports nest too.
    sys.setrecursionlimit(len(inspect.stack(0)) + COUNT)
    try:
        result = model(x)
    finally:
        sys.setrecursionlimit(limit)
    torch.testing.assert_close(result, plain(x), rtol=1e-4, atol=1e-4)
    assert any("a" in layers for layers in fused_calls(model))
