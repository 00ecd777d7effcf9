"""Every kind of block through real Inductor, by both ways in, in training and in inference."""

import copy

import pytest
import torch
from torch import nn

from mlpfuse.ir.ops import KINDS
from mlpfuse.runtime import ops
from tests.chains import ON_GPU
from tests.hazards.twins import N_IN, WIDTH, assert_same, fuse, infer, step
from tests.ir.test_ops import CUDA_ONLY

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

QUICK_ON_A_CPU = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}


class Everything(nn.Module):
    """Each block is small, and one graph holds them all, since Inductor takes seconds for a graph."""

    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(N_IN, 2 * WIDTH), nn.Linear(WIDTH, N_IN)
        self.join, self.out = nn.Linear(2 * N_IN, WIDTH), nn.Linear(WIDTH, N_IN)
        self.rms, self.norm, self.batch = nn.RMSNorm(N_IN), nn.LayerNorm(N_IN), nn.BatchNorm1d(WIDTH)
        self.gain, self.offset = nn.Parameter(torch.rand(N_IN)), nn.Parameter(torch.rand(N_IN))
        self.around_one = nn.Parameter(torch.rand(N_IN))
        self.drop, self.drop_in_place = nn.Dropout(0.25), nn.Dropout(0.25, inplace=True)
        self.points = nn.Sequential(nn.Conv1d(N_IN, WIDTH, 1), nn.Tanh(), nn.Conv1d(WIDTH, N_IN, 1))
        self.chain = nn.Sequential(nn.Linear(N_IN, WIDTH), nn.GELU(), nn.Linear(WIDTH, 3), nn.Sigmoid())
        self.batch.eval()

    def forward(self, x):
        value, gate = self.both(self.rms(x)).chunk(2, dim=-1)
        h = self.norm(x + self.down(self.drop(value * gate.tanh()))).softmax(-1)
        h = self.out(self.batch(self.join(torch.cat([h, x], -1))).relu()) * self.gain + self.offset
        h = h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + self.around_one.float())
        h = self.drop_in_place(h).softmax(-1)
        return self.chain(self.points(h.T[None].contiguous())[0].T)


@pytest.mark.parametrize("way", ["optimize", pytest.param("backend", marks=pytest.mark.gpu)])
@torch._inductor.config.patch(fallback_random=True)  # It then draws the masks that eager does.
@torch._inductor.config.patch(QUICK_ON_A_CPU)
def test_every_op_compiles_and_gives_eagers_numbers(device, way, monkeypatch):
    torch.compiler.reset()
    ops.calls.clear()
    monkeypatch.setattr(ops, "_segments", {})
    plain, x = Everything().to(device), torch.randn(16, N_IN, device=device)
    model = copy.deepcopy(plain)
    if way == "optimize":
        fast = torch.compile(fuse(model), fullgraph=True)
    else:
        options = {"force": True, "backends": ["triton"]}
        fast = torch.compile(model, fullgraph=True, backend="mlpfuse", options=options)
    for run in (lambda net, call: step(net, x, call), lambda _, call: infer(call, x))[: 1 + ON_GPU]:
        found = []
        for pair in ((model, fast), (plain, plain)):
            torch.manual_seed(0)
            found.append(run(*pair))
        assert_same(*found, tolerance=1e-4)
    assert ops.calls["triton backward"] == 4
    kinds = {op.kind for one in ops._segments.values() for op in one.workload.graph.ops}
    assert kinds == KINDS.keys() - CUDA_ONLY.keys()


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["optimize", "backend"])
def test_a_transformer_encoder_trains_with_dropout(device, way):
    torch.compiler.reset()
    ops.calls.clear()
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device)
    if way == "optimize":
        fast = torch.compile(fuse(model))
    else:
        fast = torch.compile(model, backend="mlpfuse", options={"force": True, "backends": ["triton"]})
    with torch.autocast("cuda", torch.bfloat16):
        found = step(model, torch.randn(4, 16, 32, device=device), fast)
    assert ops.calls == {"triton": 2, "triton backward": 2}
    assert all(one.isfinite().all() and one.any() for one in found.values())
