"""Optimize a small MLP, then print the plan, the error and the speed-up.

With no GPU it prints the plan predicted for an H100, and checks the fused kernel on the CPU.
"""

import copy
from functools import partial
from itertools import pairwise

import torch
from common import GPU, arguments, microseconds, relative_error, save
from torch import nn

import mlpfuse

ROWS = 1 << 20


def mlp(*widths, bias=True):
    layers = [part for n_in, n_out in pairwise(widths) for part in (nn.Linear(n_in, n_out, bias), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def check(model, original, x):
    exact = copy.deepcopy(original).double()(x.double())
    errors = {"mlpfuse": relative_error(model(x), exact), "torch": relative_error(original(x), exact)}
    backend = mlpfuse.activity(model).chains[0].backend
    print(
        f"Ran on {backend}. Error against float64: {errors['mlpfuse']:.1e} (PyTorch: {errors['torch']:.1e})"
    )
    return {"backend": backend, "errors": errors}


def on_gpu():
    original = mlp(32, 64, 64, 3).cuda().half()
    x = torch.randn(ROWS, 32, device="cuda", dtype=torch.half)

    model = mlpfuse.optimize(copy.deepcopy(original))

    figures = check(model, original, x)
    print(mlpfuse.explain(model, (x,)))
    us = microseconds({"torch": partial(original, x), "mlpfuse": partial(model, x)})
    print(
        f"Measured: {us['torch']:.0f} us -> {us['mlpfuse']:.0f} us, {us['torch'] / us['mlpfuse']:.1f}x faster"
    )
    return figures | {"us": us, "tinycudann_or_linear": tinycudann_or_linear()}


def tinycudann_or_linear():
    """With backends=["tcnn"] the choice is between two. Time both, to see that it is the right one."""
    original = mlp(64, 128, 128, 128, 16, bias=False).cuda().half()
    try:
        model = mlpfuse.optimize(copy.deepcopy(original), backends=["tcnn"])
    except RuntimeError as error:
        print(f"\nLeaving out the choice between tinycudann and nn.Linear: {error}")
        return []
    forced = mlpfuse.optimize(copy.deepcopy(original), backends=["tcnn"], force=True)
    print('\nbackends=["tcnn"], bias-free 64-128-128-128-16:')
    lines = []
    for rows in (256, 4 * ROWS):
        x = torch.randn(rows, 64, device="cuda", dtype=torch.half)
        model(x)
        choice = mlpfuse.activity(model).chains[0].backend
        us = microseconds({"torch": partial(original, x), "tcnn": partial(forced, x)})
        times = "nn.Linear {torch:.0f} us, tinycudann {tcnn:.0f} us".format(**us)
        print(f"{rows:>10,} rows: chose {choice:5}  {times}")
        lines.append({"rows": rows, "choice": choice, "us": us})
    return lines


def on_cpu():
    original = mlp(32, 64, 64, 3).half()
    print(f"No GPU here. Predicted for {ROWS:,} rows from the shipped H100 table, not measured:")
    with torch.device("meta"):  # A prediction needs only shapes and dtypes.
        report = mlpfuse.explain(mlp(32, 64, 64, 3).half(), (torch.empty(ROWS, 32).half(),), gpu="h100")
    print(report)
    print("\nChecking the rewrite on the CPU, through Triton's interpreter:")
    model = mlpfuse.optimize(copy.deepcopy(original), force=True)
    return check(model, original, torch.randn(200, 32, dtype=torch.half)) | {"predicted": report.to_dict()}


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        save(options.out, "quickstart", on_gpu() if GPU else on_cpu())
