"""Where does fusing stop paying? Time and memory of a bias-free Linear-ReLU-Linear block, by width.

Forward and backward, in fp32 and under fp16 autocast, for nn.Linear, tinycudann (always fp16, JIT off)
and mlpfuse. Needs matplotlib. With no GPU it only tries itself out, on tiny sizes.
"""

import copy
import gc
import json
import math
from functools import partial
from itertools import product
from pathlib import Path

import torch
from common import (
    DEVICE,
    GPU,
    arguments,
    keep_backward_on_this_thread,
    load_tinycudann,
    microseconds,
    peak_bytes,
    positive,
    save,
)
from matplotlib.figure import Figure
from torch import nn

import mlpfuse

BATCHES = {"tokens": "2 x 2048 tokens", "large": "large batch"}
STYLES = {"nn.Linear": "C0o-", "FullyFusedMLP": "C1s-", "CutlassMLP": "C4^-", "mlpfuse": "C2.-"}


def input_shape(batch, width):
    if not GPU:
        return (2, 16, width) if batch == "tokens" else (64, width)
    # A large batch is 2^20 rows, or as many as make 2^27 values, so that the widest blocks fit.
    return (2, 2048, width) if batch == "tokens" else (min(1 << 20, (1 << 27) // width), width)


def block(width):
    with DEVICE:
        return nn.Sequential(
            nn.Linear(width, width, bias=False), nn.ReLU(), nn.Linear(width, width, bias=False)
        )


def training_step(model, x, grad, autocast):
    leaves = [x, *model.parameters()]

    def step():
        with torch.autocast(DEVICE.type, torch.half, enabled=autocast):
            y = model(x)
        torch.autograd.grad(y, leaves, grad)

    return step


def tensors(shape, autocast):
    x = torch.randn(shape, device=DEVICE, requires_grad=True)
    return x, torch.randn(shape, device=DEVICE, dtype=torch.half if autocast else torch.float) / 1024


def bytes_outside_torch():
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def measure_torch(width):
    original = block(width)
    for batch, autocast in product(BATCHES, (False, True)):
        x, grad = tensors(input_shape(batch, width), autocast)
        models = {"nn.Linear": original, "mlpfuse": mlpfuse.optimize(copy.deepcopy(original), force=not GPU)}
        steps = {name: training_step(model, x, grad, autocast) for name, model in models.items()}
        us = microseconds(steps, rounds=(7 if width <= 1024 else 2) if GPU else 1)
        for name, step in steps.items():
            point = {"name": name, "batch": batch, "autocast": autocast, "width": width}
            ran = (
                [chain.backend for chain in mlpfuse.activity(models[name]).chains]
                if name == "mlpfuse"
                else []
            )
            yield point | {"rows": x.numel() // width, "us": us[name], "bytes": peak_bytes(step), "ran": ran}


def measure_tinycudann(tcnn, width):
    for name in ("FullyFusedMLP", "CutlassMLP")[width > 128 :]:
        model = tcnn.Network(width, width, {"otype": name, "n_neurons": width, "n_hidden_layers": 1})
        for batch in BATCHES:
            x, grad = tensors((torch.Size(input_shape(batch, width)[:-1]).numel(), width), autocast=True)
            step = training_step(model, x, grad, autocast=False)
            us = microseconds({name: step}, rounds=7 if width <= 1024 else 2)[name]
            peak, held = peak_bytes(step), bytes_outside_torch()
            torch.cuda.synchronize()
            tcnn.free_temporary_memory()  # What this gives back was its own arena.
            point = {"name": name, "batch": batch, "autocast": True, "width": width, "rows": len(x)}
            yield point | {"us": us, "bytes": peak + max(0, held - bytes_outside_torch())}


def plot(figures, folder):
    figure = Figure(figsize=(15, 9), layout="constrained")
    grid = figure.subplots(3, 4, sharex=True)
    for column, (batch, autocast) in enumerate(product(BATCHES, (True, False))):
        time, ratio, memory = grid[:, column]
        curves = {}
        for point in figures["points"]:
            if point["batch"] == batch and (point["autocast"] == autocast or "MLP" in point["name"]):
                curves.setdefault(point["name"], {})[point["width"]] = point
        baseline = {width: one["us"] for width, one in curves.get("nn.Linear", {}).items()}
        for name, curve in curves.items():
            lower = "MLP" in name and not autocast
            look = {"label": f"{name} (fp16)" if lower else name, "alpha": 0.35 if lower else 1}
            widths, points = list(curve), curve.values()
            time.plot(widths, [1e3 * one["us"] / one["rows"] for one in points], STYLES[name], **look)
            gains = [baseline.get(width, math.nan) / one["us"] for width, one in curve.items()]
            ratio.plot(widths, gains, STYLES[name], **look)
            memory.plot(widths, [(one["bytes"] or 1) / one["rows"] for one in points], STYLES[name], **look)
        time.set(title=f"{BATCHES[batch]}, {'fp16 autocast' if autocast else 'fp32'}", yscale="log")
        ratio.set_ylim(bottom=0)
        memory.set(xlabel="width", yscale="log")
        time.legend()
    labels = ("nanoseconds a row", "speed-up over nn.Linear", "peak bytes a row")
    for axes, label in zip(grid[:, 0], labels, strict=True):
        axes.set_ylabel(label)
    ticks = sorted({point["width"] for point in figures["points"]})[::2]
    for axes in grid.flat:
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(str, ticks))
        axes.grid(alpha=0.3)
    figure.suptitle(f"Linear-ReLU-Linear, forward and backward, {figures['device']}")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "crossover.png", dpi=100)


def run(widths, folder):
    keep_backward_on_this_thread()
    tcnn = load_tinycudann()
    gc.freeze()  # tinycudann collects garbage each time that it frees its arena.
    measures = [measure_torch, partial(measure_tinycudann, tcnn)] if tcnn else [measure_torch]
    points = []
    for width, measure in product(widths, measures):
        try:
            for point in measure(width):
                points.append(point)
                precision = "fp16" if point["autocast"] else "fp32"
                ran = " ".join(point.get("ran", ()))
                print("{width:>6} {batch:>6} {} {name:>13} {us:10.0f} us {}".format(precision, ran, **point))
        except RuntimeError as error:  # Usually out of memory.
            print(f"Width {width} was cut short: {str(error).splitlines()[0]}")
        figures = save(folder, "crossover", {"points": points})
        torch.cuda.empty_cache()
    return figures


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--max-width", type=positive, default=16384 if GPU else 16, help="from 16 to 16384")
    parser.add_argument("--redraw", type=Path, metavar="JSON", help="only plot the figures of an earlier run")
    options = parser.parse_args()
    widths = [1 << power for power in range(4, 15) if 1 << power <= max(16, options.max_width)]
    plot(json.loads(options.redraw.read_text()) if options.redraw else run(widths, options.out), options.out)
    print(f"The plot is {options.out / 'crossover.png'}")
