"""Time whole blocks from tests/zoo.py: skips and heads, norms and residuals, gates, and 1x1 convolutions.

Inference is in fp16. Training is forward plus backward under fp16 autocast, with input gradients.
With no GPU it checks one of them on a few rows, through Triton's interpreter.
"""

import copy
import sys
from pathlib import Path

import torch
from common import DEVICE, GPU, arguments, microseconds, peak_bytes, positive, relative_error, save
from torch.utils._pytree import tree_leaves

import mlpfuse

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.zoo import CASES

NAMES = ["edge_update", "gated_feed_forward", "skip_field", "normalised_dynamics", "split_gate"]


def cast(inputs, dtype, training):
    return [x.detach().to(dtype).requires_grad_(training) if x.is_floating_point() else x for x in inputs]


def step_of(model, inputs, training):
    """A function that runs the model and returns its outputs."""
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    grads = []

    def step():
        with torch.set_grad_enabled(training), torch.autocast(DEVICE.type, torch.half, enabled=training):
            outputs = tree_leaves(model(*inputs))
        if training:
            grads[:] = grads or [torch.randn_like(y) / 64 for y in outputs]
            torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
        return outputs

    return step


def compare(name, rows, training):
    original = CASES[name].build().eval().to(DEVICE, torch.float if training else torch.half)
    given = [x.to(DEVICE, torch.half if x.is_floating_point() else None) for x in CASES[name].inputs(rows)]
    models = {"eager": original, "mlpfuse": mlpfuse.optimize(copy.deepcopy(original), force=not GPU)}
    steps = {
        key: step_of(model, cast(given, torch.half, training), training) for key, model in models.items()
    }
    exact = step_of(copy.deepcopy(original).double(), cast(given, torch.double, False), False)()
    errors = {key: max(map(relative_error, step(), exact)) for key, step in steps.items()}
    us = microseconds(steps, rounds=7 if GPU else 1)
    chains = mlpfuse.activity(models["mlpfuse"]).chains
    ran = ", ".join(" + ".join([f"{one.backend} {one.setting}".strip(), *one.extras]) for one in chains)
    print(f"{name}, {'training' if training else 'inference'}: ran on {ran}")
    print("  {eager:.0f} us -> {mlpfuse:.0f} us".format(**us), end=f", {us['eager'] / us['mlpfuse']:.2f}x; ")
    print("error against float64 {mlpfuse:.1e} (eager: {eager:.1e})".format(**errors))
    peaks = {key: peak_bytes(step) for key, step in steps.items()}
    return {"name": name, "training": training, "us": us, "errors": errors, "peak_bytes": peaks, "ran": ran}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--model", action="append", choices=CASES, metavar="NAME", help="a model of the zoo")
    parser.add_argument("--rows", type=positive, default=1 << 18 if GPU else 16)
    options = parser.parse_args()
    torch.manual_seed(0)
    lines = [
        compare(name, options.rows, training)
        for name in options.model or (NAMES if GPU else NAMES[:1])
        for training in (False, True)[: 1 + GPU]
    ]
    save(options.out, "blocks", {"rows": options.rows, "lines": lines})
