"""Compare the error of strict fp32's gradients with PyTorch's, where a loss is near its minimum.

The targets are a model's own outputs plus noise of 1e-3 of their spread. The rows' gradients then nearly
cancel, so an error that is alike in all rows stands out. Errors are against float64.
With no GPU the first model runs on a few rows, through Triton's interpreter.
"""

import copy
import math
from functools import partial
from itertools import pairwise

import torch
from common import DEVICE, GPU, arguments, positive, relative_error, save
from torch import nn

import mlpfuse


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(x)


def network(widths, *between, bias=True):
    layers = [nn.Linear(*sides, bias) for sides in pairwise(widths)]
    hidden = [part for layer in layers[:-1] for part in (layer, *(make() for make in between))]
    return nn.Sequential(*hidden, layers[-1]).to(DEVICE)


WIDE, FIELD = (64, 128, 128, 16), (3, 64, 64, 64, 1)
#: Each with the order of the derivative that the loss sees.
CASES = {
    "ReLU, 64-128-128-16": (partial(network, WIDE, nn.ReLU), 0),
    "ReLU, no biases": (partial(network, FIELD, nn.ReLU, bias=False), 0),
    "ELU": (partial(network, FIELD, nn.ELU), 0),
    "SiLU": (partial(network, FIELD, nn.SiLU), 0),
    "Sine": (partial(network, FIELD, Sine), 0),
    "LayerNorm and GELU": (partial(network, FIELD, partial(nn.LayerNorm, 64), nn.GELU), 0),
    "Softplus(100)": (partial(network, FIELD, partial(nn.Softplus, 100)), 0),
    "Softplus(100), first derivative": (partial(network, FIELD, partial(nn.Softplus, 100)), 1),
    "Tanh, second derivative": (partial(network, FIELD, nn.Tanh), 2),
    "SiLU, second derivative": (partial(network, FIELD, nn.SiLU), 2),
}


def predict(model, x, order):
    y = model(x := x.to(model[0].weight.dtype, copy=True).requires_grad_(order > 0))
    for _ in range(order):
        (y,) = torch.autograd.grad(y[:, 0].sum(), x, create_graph=True)
    return y


def gradient(model, x, target, order):
    model.zero_grad()
    (predict(model, x, order) - target).square().sum().backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])


def compare(name, options):
    (build, order), errors = CASES[name], {"eager": [], "mlpfuse": []}
    fused = mlpfuse.optimize(build(), force=not GPU)
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        fused.load_state_dict((plain := build()).state_dict())
        exact, x = copy.deepcopy(plain).double(), torch.rand(options.rows, plain[0].in_features) * 2 - 1
        y = predict(exact, x := x.to(DEVICE), order).detach()
        target = (y + 1e-3 * y.std() * torch.randn_like(y)).float()
        for _ in range(3 * (order > 0 and not seed)):  # Higher derivatives are fused from the third step.
            gradient(fused, x, target, order)
        expected = gradient(exact, x, target, order)
        for model, found in zip((plain, fused), errors.values(), strict=True):
            found.append(relative_error(gradient(model, x, target, order), expected))
    eager, ours = (math.hypot(*found) / math.sqrt(options.seeds) for found in errors.values())
    ratios = [mine / theirs for theirs, mine in zip(*errors.values(), strict=True)]
    ran = sorted({entry.backend for entry in mlpfuse.activity(fused).chains if entry.calls})
    print(
        f"{name}: eager {eager:.1e}, mlpfuse {ours:.1e} on {' and '.join(ran)}; "
        f"{ours / eager:.2f}x, and {min(ratios):.2f} to {max(ratios):.2f}x by seed"
    )
    return {"name": name, "errors": errors, "ran": ran}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--rows", type=positive, default=1 << 18 if GPU else 64)
    parser.add_argument("--seeds", type=positive, default=16 if GPU else 1)
    options = parser.parse_args()
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    save(
        options.out,
        "near_minimum",
        {"lines": [compare(name, options) for name in [*CASES][: None if GPU else 1]]},
    )
