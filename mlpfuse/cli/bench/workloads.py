"""Whole training steps, as each field writes them: its usual sizes, precision and loss.

`WORKLOADS[name].build(shrink)` gives a model and a function from that model to its loss, on the
default device. `shrink` divides the row counts, for tests on a CPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlpfuse.ir.workload import Precision

#: The model, or a compiled function that calls it.
Model = Callable[..., Any]
Built = tuple[nn.Module, Callable[[Model], Tensor]]
Build = Callable[[int], Built]


class Workload(NamedTuple):
    build: Build
    precision: Precision  # "fp16" and "bf16" mean autocast.
    holds_derivatives: bool = False


WORKLOADS: dict[str, Workload] = {}


def workload(precision: Precision, *, holds_derivatives: bool = False) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        WORKLOADS[build.__name__] = Workload(build, precision, holds_derivatives)
        return build

    return register


def mlp(widths: Sequence[int], act: Callable[[], nn.Module], *tail: nn.Module) -> nn.Sequential:
    parts = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), act())]
    return nn.Sequential(*parts[:-1], *tail)


def octaves(x: Tensor, count: int) -> Tensor:
    return torch.cat([x] + [wave(x * 2.0**k) for k in range(count) for wave in (torch.sin, torch.cos)], -1)


def derivative(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


# Neural fields


class Radiance(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.ModuleList(nn.Linear({0: 63, 5: 319}.get(i, 256), 256) for i in range(8))
        self.density, self.feature = nn.Linear(256, 1), nn.Linear(256, 256)
        self.colour = mlp([283, 128, 3], nn.ReLU, nn.Sigmoid())

    def forward(self, points: Tensor, views: Tensor) -> tuple[Tensor, Tensor]:
        h = code = octaves(points, 10)
        for i, layer in enumerate(self.trunk):
            h = F.relu(layer(h))
            if i == 4:
                h = torch.cat([code, h], -1)
        return self.density(h), self.colour(torch.cat([self.feature(h), octaves(views, 4)], -1))


def render_loss(samples: tuple[Tensor, Tensor], target: Tensor) -> Tensor:
    density, colour = samples
    depth = F.softplus(density.float()).view(len(target), -1) / 32
    weight = torch.exp(depth - depth.cumsum(1)) * (1 - torch.exp(-depth))
    return F.mse_loss((weight[..., None] * colour.view(len(target), -1, 3)).sum(1), target)


@workload("fp32")
def radiance(shrink: int = 1) -> Built:
    rays = max(1, 1024 // shrink)
    points, views, target = torch.rand(rays * 192, 3), torch.rand(rays * 192, 3), torch.rand(rays, 3)
    return Radiance(), lambda model: render_loss(model(points, views), target)


@workload("fp16")
def radiance_amp(shrink: int = 1) -> Built:
    return radiance(shrink)


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(30 * x)


@workload("fp32")
def sine_image(shrink: int = 1) -> Built:
    pixels, colours = torch.rand(2**18 // shrink, 2), torch.rand(2**18 // shrink, 3)
    model = mlp([2, 256, 256, 256, 3], Sine)
    for layer in model[2::2].children():
        nn.init.uniform_(layer.get_parameter("weight"), -math.sqrt(6 / 256) / 30, math.sqrt(6 / 256) / 30)
    return model, lambda model: F.mse_loss(model(pixels), colours)


# Losses that hold derivatives


class Surface(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = mlp([39, 128, 128, 128, 128, 1], lambda: nn.Softplus(beta=100))
        for layer in self.layers[::2].children():
            nn.utils.parametrizations.weight_norm(layer)

    def forward(self, points: Tensor) -> Tensor:
        return self.layers(octaves(points, 6))


@workload("fp32", holds_derivatives=True)
def surface(shrink: int = 1) -> Built:
    points, target = torch.rand(2**17 // shrink, 3), torch.rand(2**17 // shrink, 1)

    def loss(model: Model) -> Tensor:
        x = points.detach().requires_grad_()
        distance = model(x)
        return F.l1_loss(distance, target) + 0.1 * (derivative(distance, x).norm(dim=-1) - 1).square().mean()

    return Surface(), loss


@workload("fp32", holds_derivatives=True)
def burgers(shrink: int = 1) -> Built:
    inside, edge = torch.rand(10_000 // shrink, 2), torch.rand(max(1, 400 // shrink), 2)

    def loss(model: Model) -> Tensor:
        x = inside.detach().requires_grad_()
        u = model(x)
        du = derivative(u, x)
        u_xx = derivative(du[:, :1], x)[:, :1]
        residual = du[:, 1:] + u * du[:, :1] - 0.003 * u_xx
        return residual.square().mean() + F.mse_loss(model(edge), torch.sin(edge[:, :1]))

    return mlp([2, 50, 50, 50, 50, 1], nn.Tanh), loss


@workload("fp32", holds_derivatives=True)
def cavity_flow(shrink: int = 1) -> Built:
    inside = torch.rand(2**17 // shrink, 2)

    def loss(model: Model) -> Tensor:
        x = inside.detach().requires_grad_()
        u, v, p = model(x).unbind(-1)
        du, dv, dp = derivative(u, x), derivative(v, x), derivative(p, x)
        total = (du[:, 0] + dv[:, 1]).square().mean()
        for axis, d in enumerate((du, dv)):
            laplacian = derivative(d[:, 0], x)[:, 0] + derivative(d[:, 1], x)[:, 1]
            total = total + (u * d[:, 0] + v * d[:, 1] + dp[:, axis] - 0.01 * laplacian).square().mean()
        return total

    return mlp([2, 64, 64, 64, 64, 3], nn.Tanh), loss


class Potential(nn.Module):
    centres: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(10, 128)
        self.register_buffer("centres", torch.linspace(0, 5, 50))
        self.filters = nn.ModuleList(mlp([50, 128, 128], nn.SiLU) for _ in range(3))
        self.senders = nn.ModuleList(nn.Linear(128, 128, bias=False) for _ in range(3))
        self.updates = nn.ModuleList(mlp([128, 128, 128], nn.SiLU) for _ in range(3))
        self.energy = mlp([128, 64, 1], nn.SiLU)

    def forward(self, kinds: Tensor, positions: Tensor, source: Tensor, sink: Tensor) -> Tensor:
        length = (positions[source] - positions[sink]).norm(dim=-1, keepdim=True)
        basis = torch.exp(-10 * (length - self.centres) ** 2)
        h = self.embed(kinds)
        for filters, sender, update in zip(self.filters, self.senders, self.updates, strict=True):
            messages = sender(h).index_select(0, source) * filters(basis)
            h = h + update(torch.zeros_like(h).index_add(0, sink, messages))
        return self.energy(h)


def neighbours(nodes: int, degree: int) -> tuple[Tensor, Tensor]:
    sink = torch.arange(nodes).repeat_interleave(degree)
    return (sink + torch.randint(1, min(nodes, 200), sink.shape)) % nodes, sink


@workload("fp32", holds_derivatives=True)
def force_field(shrink: int = 1) -> Built:
    atoms = max(4, 8192 // shrink)
    kinds, positions, forces = torch.randint(10, (atoms,)), 3 * torch.rand(atoms, 3), torch.randn(atoms, 3)
    edges = neighbours(atoms, 32)

    def loss(model: Model) -> Tensor:
        x = positions.detach().requires_grad_()
        energy = model(kinds, x, *edges)
        return energy.mean().square() + F.mse_loss(-derivative(energy, x), forces)

    return Potential(), loss


# Control


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = (mlp([48, 512, 256, 128, out], nn.ELU) for out in (12, 1))
        self.log_std = nn.Parameter(torch.zeros(12))

    def forward(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        z = (action - self.actor(state)) * torch.exp(-self.log_std)
        return (-0.5 * z * z - self.log_std).sum(-1), self.critic(state).squeeze(-1)


@workload("tf32")
def locomotion(shrink: int = 1) -> Built:
    rows = 24_576 // shrink
    state, action, (advantage, returns) = torch.randn(rows, 48), torch.randn(rows, 12), torch.randn(2, rows)
    old = -0.5 * action.square().sum(-1)

    def loss(model: Model) -> Tensor:
        log_prob, value = model(state, action)
        ratio = torch.exp(log_prob - old)
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return F.mse_loss(value, returns) - gain.mean()

    return Agent(), loss


class TwinCritics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor = mlp([17, 256, 256, 6], nn.ReLU, nn.Tanh())
        self.first, self.second = (mlp([23, 256, 256, 1], nn.ReLU) for _ in range(2))

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        pair = torch.cat([state, self.actor(state)], -1)
        return self.first(pair), self.second(pair)


@workload("fp32")
def twin_critics(shrink: int = 1) -> Built:
    state, target = torch.randn(max(2, 256 // shrink), 17), torch.randn(max(2, 256 // shrink), 1)
    return TwinCritics(), lambda model: sum(F.mse_loss(q, target) for q in model(state))  # type: ignore[return-value]


class StackedLinear(nn.Module):
    def __init__(self, members: int, a: int, b: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, a, b) / math.sqrt(a))
        self.bias = nn.Parameter(torch.zeros(members, 1, b))

    def forward(self, x: Tensor) -> Tensor:
        return torch.matmul(x, self.weight) + self.bias


@workload("tf32")
def ensemble(shrink: int = 1) -> Built:
    inputs, target = torch.randn(10, 8192 // shrink, 23), torch.randn(10, 8192 // shrink, 18)
    parts = [m for a, b in pairwise([23, 200, 200, 200, 18]) for m in (StackedLinear(10, a, b), nn.SiLU())]
    return nn.Sequential(*parts[:-1]), lambda model: F.mse_loss(model(inputs), target)


# Graphs, points and tokens


class MeshNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(width: int) -> nn.Sequential:
            return mlp([width, 128, 128, 128], nn.ReLU, nn.LayerNorm(128))

        self.node_in, self.edge_in, self.out = block(11), block(3), mlp([128, 128, 128, 2], nn.ReLU)
        self.edge_steps = nn.ModuleList(block(384) for _ in range(6))
        self.node_steps = nn.ModuleList(block(256) for _ in range(6))

    def forward(self, nodes: Tensor, edges: Tensor, source: Tensor, sink: Tensor) -> Tensor:
        h, e = self.node_in(nodes), self.edge_in(edges)
        for edge_step, node_step in zip(self.edge_steps, self.node_steps, strict=True):
            e = e + edge_step(torch.cat([e, h[source], h[sink]], -1))
            h = h + node_step(torch.cat([h, torch.zeros_like(h).index_add_(0, sink, e)], -1))
        return self.out(h)


@workload("bf16")
def mesh(shrink: int = 1) -> Built:
    count = max(4, 50_000 // shrink)
    graph = torch.randn(count, 11), torch.randn(6 * count, 3), *neighbours(count, 6)
    target = torch.randn(count, 2)
    return MeshNet(), lambda model: F.mse_loss(model(*graph).float(), target)


@workload("fp32")
def point_groups(shrink: int = 1) -> Built:
    groups = max(2, 512 // shrink)
    points, target = torch.randn(24, 6, 32, groups), torch.randn(24, 128, groups)
    layers = [(nn.Conv2d(a, b, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairwise([6, 64, 64, 128])]
    model = nn.Sequential(*(m for layer in layers for m in layer))
    return model, lambda model: F.mse_loss(model(points).amax(2), target)


@workload("bf16")
def narrow_encoder(shrink: int = 1) -> Built:
    tokens, target = torch.randn(2, max(1, 1024 // shrink), 128, 128)
    layer = nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 4), lambda model: F.mse_loss(model(tokens).float(), target)
