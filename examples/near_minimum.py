"""Compare the error of strict fp32's gradients with PyTorch's, where a loss is near its minimum.

The targets are a model's own outputs plus noise of 1e-3 of their spread. The rows' gradients then nearly
cancel, so an error that is alike in all rows stands out. Errors are against float64, as the root mean
square over the seeds. PyTorch also runs with the hidden units reordered, which shows what chance alone does.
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


@torch.no_grad()
def reordered(model):
    """The same function with its hidden units backwards, so that PyTorch adds in another order."""
    model = copy.deepcopy(model)
    for param in model[:-1].parameters():
        param.copy_(param.flip(0))
    for weight in (param for param in model[1:].parameters() if param.dim() == 2):
        weight.copy_(weight.flip(1))
    return model


def compare(name, options):
    (build, order), errors = CASES[name], {"eager": [], "mlpfuse": [], "reordered": []}
    fused = mlpfuse.optimize(build(), force=not GPU)
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        fused.load_state_dict((plain := build()).state_dict())
        x, other = (torch.rand(options.rows, plain[0].in_features) * 2 - 1).to(DEVICE), reordered(plain)
        exact, other_exact = (copy.deepcopy(model).double() for model in (plain, other))
        y = predict(exact, x, order).detach()
        step = partial(gradient, x=x, target=(y + 1e-3 * y.std() * torch.randn_like(y)).float(), order=order)
        for _ in range(3 * (order > 0 and not seed)):  # Higher derivatives are fused from the third step.
            step(fused)
        expected = [step(exact)] * 2 + [step(other_exact)]
        for found, model, truth in zip(errors.values(), (plain, fused, other), expected, strict=True):
            found.append(relative_error(step(model), truth))
    ran, eager = sorted({one.backend for one in mlpfuse.activity(fused).chains if one.calls}), errors["eager"]
    print(f"{name}, on {' and '.join(ran)}: eager's error is {math.hypot(*eager) / len(eager) ** 0.5:.1e}")
    for key in ("mlpfuse", "reordered"):
        ratios = [own / theirs for own, theirs in zip(errors[key], eager, strict=True)]
        overall = math.hypot(*errors[key]) / math.hypot(*eager)
        print(f"{key:>11}: {overall:.2f}x that, and {min(ratios):.2f} to {max(ratios):.2f}x by seed")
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
