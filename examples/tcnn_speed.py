"""Time the modules of mlpfuse.tcnn beside tinycudann's, with its JIT on and off, on the same parameters.

Training is the forward and the parameters' gradient, for a given gradient of the output.
Without tinycudann only mlpfuse's are timed. With no GPU they run on a few rows, in torch ops.
"""

import torch
from common import (
    DEVICE,
    GPU,
    arguments,
    keep_backward_on_this_thread,
    load_tinycudann,
    microseconds,
    positive,
    relative_error,
    save,
)

from mlpfuse import tcnn

GRID = {"otype": "HashGrid", "n_levels": 16, "n_features_per_level": 2, "per_level_scale": 1.5}
GRID["log2_hashmap_size"] = 19 if GPU else 8
HARMONICS = {"otype": "SphericalHarmonics", "degree": 4}


def network(width, depth):
    return {"otype": "FullyFusedMLP", "activation": "ReLU", "n_neurons": width, "n_hidden_layers": depth}


CASES = {
    "64 wide": lambda package: package.Network(32, 16, network(64, 3)),
    "128 wide": lambda package: package.Network(32, 16, network(128, 3)),
    "hash grid": lambda package: package.NetworkWithInputEncoding(3, 4, GRID, network(64, 2)),
    "harmonics": lambda package: package.NetworkWithInputEncoding(3, 4, HARMONICS, network(64, 2)),
}


def contestants(make, real):
    models = {"mlpfuse": make(tcnn)}
    for jit in (False, True)[: 1 + real.supports_jit_fusion()] if real else ():
        models["tinycudann" + ", JIT" * jit] = model = make(real)
        model.load_state_dict(models["mlpfuse"].state_dict())
        model.jit_fusion = jit
    return models


def step_of(model, x, grad, training):
    model.requires_grad_(training)  # tinycudann goes by this, and not by the grad mode.

    def step():
        y = model(x)
        return torch.autograd.grad(y, model.params, grad) if training else y

    return step


def compare(name, models, rows, training):
    ours = models["mlpfuse"]
    x = torch.rand(rows, ours.n_input_dims, device=DEVICE)
    grad = torch.randn(rows, ours.n_output_dims, device=DEVICE, dtype=ours.dtype) / 1024
    steps = {key: step_of(model, x, grad, training) for key, model in models.items()}
    us = microseconds(steps, rounds=7 if GPU else 1)
    apart = max(relative_error(model(x), ours(x)) for model in models.values())
    times = ", ".join(f"{key} {time:.0f} us" for key, time in us.items())
    peers = [time for key, time in us.items() if key != "mlpfuse"]
    verdict = f"; {min(peers) / us['mlpfuse']:.2f}x, and outputs within {apart:.1e}" if peers else ""
    print(f"{name}, {'training' if training else 'inference'} on {rows:,} rows: {times}{verdict}")
    return {"name": name, "rows": rows, "training": training, "us": us, "apart": apart}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--rows", type=positive, nargs="+", default=[1 << 18, 1 << 20] if GPU else [64])
    options, real, lines = parser.parse_args(), load_tinycudann(), []
    torch.manual_seed(0)
    keep_backward_on_this_thread()
    for name, make in CASES.items():
        models = contestants(make, real)
        lines += [
            compare(name, models, rows, training) for rows in options.rows for training in (False, True)
        ]
    save(options.out, "tcnn_speed", {"lines": lines})
