"""Solve Poisson's equation with a physics-informed network, in eager PyTorch and through mlpfuse.

The solution on [-1, 1]² is sin(πx) sin(πy), so the error is known. The loss holds a Laplacian, which makes
each step one of the third order. Saves a plot of the error against wall-clock time. Needs matplotlib.
Higher derivatives are fused on Hopper alone. With no GPU both take a few steps on the original layers.
"""

import copy
import json
import math
import statistics
from itertools import pairwise
from pathlib import Path

import torch
from common import DEVICE, GPU, arguments, keep_backward_on_this_thread, now, positive, relative_error, save
from matplotlib.figure import Figure
from torch import nn

import mlpfuse

WIDTHS = (2, 64, 64, 64, 1)
READINGS = 25  # On each curve. The clock stops for them.
LEARNING_STEPS = 3  # In these mlpfuse learns which derivatives a step needs, and compiles them.


def network():
    parts = [part for sides in pairwise(WIDTHS) for part in (nn.Linear(*sides), nn.Tanh())]
    return nn.Sequential(*parts[:-1]).to(DEVICE)


def solution(x):
    return torch.sin(math.pi * x).prod(1)


def estimate(model, x):
    """The factor makes it zero on the boundary."""
    return model(x)[:, 0] * (1 - x[:, 0].square()) * (1 - x[:, 1].square())


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def residual(model, points):
    x = points.detach().requires_grad_()
    du = slope(estimate(model, x), x)
    laplacian = slope(du[:, 0], x)[:, 0] + slope(du[:, 1], x)[:, 1]
    return (laplacian + 2 * math.pi**2 * solution(points)).square().mean()


@torch.no_grad()
def error(model):
    """Scored by plain layers, on a grid that training never sees."""
    side, plain = torch.linspace(-1, 1, 101, device=DEVICE), network()
    plain.load_state_dict(model.state_dict())
    grid = torch.cartesian_prod(side, side)
    return relative_error(estimate(plain, grid), solution(grid))


def train(model, points, steps):
    """Returns readings of (seconds, error)."""
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    curve, spent, start = [], 0.0, now()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        residual(model, points).backward()
        optimizer.step()
        schedule.step()
        if step % max(1, steps // READINGS) == 0 or step == steps:
            spent += now() - start
            curve.append((spent, error(model)))
            start = now()
    return curve


def compare(options):
    keep_backward_on_this_thread()
    prepare = {"eager": lambda model: model, "mlpfuse": mlpfuse.optimize}
    results = {name: {"curves": [], "warm_up_seconds": []} for name in prepare}
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        untrained, points = network(), 2 * torch.rand(options.points, 2, device=DEVICE) - 1
        for name, result in results.items():
            model, start = prepare[name](copy.deepcopy(untrained)), now()
            for _ in range(LEARNING_STEPS):
                residual(model, points).backward()
            result["warm_up_seconds"].append(now() - start)
            result["curves"].append(train(model, points, options.steps))
            print(
                "seed {} {:>8}: {:.2f} s to an error of {:.3e}".format(seed, name, *result["curves"][-1][-1])
            )
    print(report := mlpfuse.activity(model))
    for result in results.values():
        times, errors = zip(*(curve[-1] for curve in result["curves"]), strict=True)
        result |= {"errors": errors, "mean_error": statistics.mean(errors), "seconds": statistics.mean(times)}
    eager, fused = results.values()
    low, high = min(eager["errors"]), max(eager["errors"])
    print(f"mlpfuse ran at {eager['seconds'] / fused['seconds']:.2f}x eager's speed.")
    print(f"Its mean error is {fused['mean_error']:.3e}. Eager's seeds span {low:.3e} to {high:.3e}.")
    ran = report.chains[0].backend
    return {"points": options.points, "steps": options.steps, "results": results, "backend": ran}


def plot(figures, folder):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for color, (name, result) in enumerate(figures["results"].items()):
        label = "{}: {mean_error:.2e} in {seconds:.1f} s".format(name, **result)
        for seed, curve in enumerate(result["curves"]):
            axes.semilogy(
                *zip(*curve, strict=True), color=f"C{color}", alpha=0.7, label=None if seed else label
            )
    title = "{steps} steps on {points:,} points, {device}".format(**figures)
    axes.set(xlabel="wall-clock seconds", ylabel="relative L2 error", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "pinn.png", dpi=120)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--points", type=positive, default=2**17 if GPU else 256)
    parser.add_argument("--steps", type=positive, default=400 if GPU else 50)
    parser.add_argument("--seeds", type=positive, default=3 if GPU else 1)
    parser.add_argument("--redraw", type=Path, metavar="JSON", help="only plot the figures of an earlier run")
    options = parser.parse_args()
    if options.redraw:
        plot(json.loads(options.redraw.read_text()), options.out)
    else:
        plot(save(options.out, "pinn", compare(options)), options.out)
    print(f"The plot is in {options.out}")
