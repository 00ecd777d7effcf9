"""Train a SIREN on a photograph to convergence in strict fp32, with eager PyTorch and through mlpfuse.

Both start from the same weights for each seed. Needs matplotlib, for its photograph.
With no GPU it takes a few steps on a thumbnail, through Triton's interpreter.
"""

import copy
import math
import statistics
from itertools import pairwise

import torch
import torch.nn.functional as F
from common import DEVICE, GPU, arguments, keep_backward_on_this_thread, now, photo, positive, psnr, save
from torch import nn

import mlpfuse

OMEGA = 30.0
TOLERANCE = 0.1  # dB


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(OMEGA * x)


def network(width):
    """As Sitzmann et al. initialise it."""
    layers = [nn.Linear(*sides) for sides in pairwise([2, width, width, width, 3])]
    for layer in layers:
        bound = 1 / 2 if layer is layers[0] else math.sqrt(6 / width) / OMEGA
        nn.init.uniform_(layer.weight, -bound, bound)
    return nn.Sequential(*[part for layer in layers for part in (layer, Sine())][:-1]).to(DEVICE)


def train(model, points, colours, steps):
    """Every pixel at every step. The rate falls to zero, so that the end point is steady."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    start = now()
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(model(points), colours)
        loss.backward()
        optimizer.step()
        schedule.step()
    return now() - start


def compare(image, options):
    keep_backward_on_this_thread()
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    points = torch.cartesian_prod(*(torch.linspace(-1, 1, side) for side in image.shape[:2])).to(DEVICE)
    colours = image.view(-1, 3).to(DEVICE) / 255
    prepare = {"eager": lambda model: model, "mlpfuse": lambda model: mlpfuse.optimize(model, force=not GPU)}
    results = {name: {"psnr": [], "seconds": [], "ran": []} for name in prepare}
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        start = network(options.width)
        for name, result in results.items():
            model = prepare[name](copy.deepcopy(start))
            F.mse_loss(model(points), colours).backward()  # Tracing and compiling are not timed.
            result["seconds"].append(train(model, points, colours, options.steps))
            ran = {backend for entry in mlpfuse.activity(model).chains for backend in entry.calls}
            result["ran"] = sorted(ran.union(result["ran"]))
            with torch.no_grad():  # The plain layers score both.
                result["psnr"].append(psnr(F.mse_loss(mlpfuse.restore(model)(points), colours)))
            print(f"seed {seed} {name:>8}: {result['psnr'][-1]:.3f} dB in {result['seconds'][-1]:.2f} s")
    for name, result in results.items():
        result |= {f"mean_{key}": statistics.mean(result[key]) for key in ("psnr", "seconds")}
        print("  mean {:>8}: {mean_psnr:.3f} dB in {mean_seconds:.2f} s".format(name, **result))
    eager, fused = results.values()
    gap, speedup = fused["mean_psnr"] - eager["mean_psnr"], eager["mean_seconds"] / fused["mean_seconds"]
    verdict = "within" if abs(gap) <= TOLERANCE else "NOT within"
    print(f"mlpfuse ran on {' and '.join(fused['ran'])}, at {speedup:.2f}x eager's speed.")
    print(f"It is {gap:+.3f} dB from eager, which is {verdict} {TOLERANCE} dB.")
    return {"size": image.shape[:2], "steps": options.steps, "results": results, "gap": gap}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--size", type=positive, default=320 if GPU else 8, help="the photo's longer side")
    parser.add_argument("--width", type=positive, default=256 if GPU else 16)
    parser.add_argument("--steps", type=positive, default=1500 if GPU else 5)
    parser.add_argument("--seeds", type=positive, default=3 if GPU else 1)
    options = parser.parse_args()
    save(options.out, "siren", compare(photo(options.size), options))
