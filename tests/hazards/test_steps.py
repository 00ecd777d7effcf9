"""The benchmark's whole steps give the plain model's loss and gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

from mlpfuse.cli.bench.steps import autocast
from mlpfuse.cli.bench.workloads import WORKLOADS
from mlpfuse.ir.reference import matmul_precision
from tests.hazards.twins import TOLERANCE, fuse, gradients, launches

#: In fp32, so few rows that no ReLU flips by rounding. In half precision, so many that the flips average out.
SHRINK = {
    "radiance": 1024,
    "radiance_amp": 32,
    "sine_image": 16384,
    "surface": 8192,
    "burgers": 1000,
    "cavity_flow": 8192,
    "force_field": 2048,
    "locomotion": 2048,
    "twin_critics": 32,
    "ensemble": 2048,
    "mesh": 64,
    "point_groups": 256,
    "narrow_encoder": 128,
}
QUICK = {"surface", "burgers", "cavity_flow", "ensemble", "point_groups"}
UNFUSABLE = {"ensemble", "point_groups"}
ROUNDS_LIKE = {"fp32": torch.float32, "tf32": torch.float16, "fp16": torch.float16, "bf16": torch.bfloat16}
LOSS_SCALE = 1024  # Keeps fp16 gradients from underflowing.


def step(model, loss, precision, device):
    def call(*args):
        if precision != "fp64":
            return model(*args)
        return tree_map(
            torch.Tensor.float, model(*(x.double() if x.is_floating_point() else x for x in args))
        )

    torch.manual_seed(1)
    with matmul_precision("tf32" if precision == "tf32" else "fp32"):
        with autocast(device, precision):
            value = loss(call)
        (LOSS_SCALE * value).backward()
    return {"loss": value.detach(), **gradients(model)}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.gpu) for name in WORKLOADS]
)
def test_same_loss_and_gradients(name, device):
    build, precision, _ = WORKLOADS[name]
    with device:
        plain, loss = build(SHRINK[name])
    # PyTorch's own rounding, measured without dropout, whose masks depend on the dtype.
    steady = copy.deepcopy(plain).train(not any(isinstance(m, nn.Dropout) for m in plain.modules()))
    exact = step(copy.deepcopy(steady).double(), loss, "fp64", device)
    rounded = step(steady, loss, precision, device)

    with launches() as seen:
        ours = step(fuse(copy.deepcopy(plain), backends=None), loss, precision, device)
    theirs = step(plain, loss, precision, device)
    assert seen or name in UNFUSABLE
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        # Within twice PyTorch's error of the truth is within three times that of PyTorch.
        limit = TOLERANCE[ROUNDS_LIKE[precision]] * value.norm() + 3 * (rounded[key] - exact[key]).norm()
        assert ours[key].dtype == value.dtype and (ours[key] - value).norm() <= limit, key
