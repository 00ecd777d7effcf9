"""Fit a coordinate network to a photograph with eager PyTorch, tinycudann and mlpfuse.

With --hash-grid the network has a hash grid, and mlpfuse.tcnn stands against tinycudann alone.
Saves the pictures, a plot of PSNR against wall-clock time, and a checkpoint. Needs matplotlib.
With no GPU it takes a few steps on a thumbnail, through Triton's interpreter.
"""

import json
import math
import statistics
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import (
    DEVICE,
    GPU,
    arguments,
    keep_backward_on_this_thread,
    load_tinycudann,
    now,
    photo,
    positive,
    psnr,
    save,
)
from matplotlib.figure import Figure
from PIL import Image
from torch import nn

import mlpfuse
import mlpfuse.tcnn

FEATURES = WIDTH = 64
POINTS = 40  # On each curve. Reading one waits for the GPU.


def network():
    hidden = [part for n_in in (FEATURES, WIDTH, WIDTH) for part in (nn.Linear(n_in, WIDTH), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 3)).to(DEVICE)


def builders():
    found = {"eager": lambda seed: network()}
    if tcnn := load_tinycudann():  # The same widths, as its own users have it: no biases, fp16 sums.
        config = {"otype": "FullyFusedMLP", "activation": "ReLU", "n_neurons": WIDTH, "n_hidden_layers": 3}
        found["tinycudann"] = lambda seed: tcnn.Network(FEATURES, 3, config, seed=seed)
    return found | {"mlpfuse": lambda seed: mlpfuse.optimize(network(), force=not GPU)}


def grid_builders():
    """The same lines, but for the package."""
    grid = {"otype": "HashGrid", "log2_hashmap_size": 15, "per_level_scale": 1.37}
    config = {"otype": "FullyFusedMLP", "activation": "ReLU", "n_neurons": WIDTH, "n_hidden_layers": 2}
    packages = {"tinycudann": load_tinycudann(), "mlpfuse": mlpfuse.tcnn}
    return {
        name: partial(tcnn.NetworkWithInputEncoding, 2, 3, grid, config)
        for name, tcnn in packages.items()
        if tcnn
    }


def backend_of(model):
    if isinstance(model, nn.Sequential):
        return mlpfuse.activity(model).chains[0].backend
    return model.layers.dispatcher.last.backend


def fourier_features(grid):
    """Sines and cosines of each pixel's position, at random frequencies."""
    frequencies = 6 * torch.randn(2, FEATURES // 2, generator=torch.Generator().manual_seed(0))
    angles = 2 * math.pi * grid @ frequencies
    return torch.cat([angles.sin(), angles.cos()], 1).to(DEVICE, torch.half)


def predict(model, features):
    with torch.autocast(DEVICE.type, torch.half):
        return model(features).float()


@torch.no_grad()
def score(model, features, pixels):
    return psnr(F.mse_loss(predict(model, features), pixels))


def train(model, features, pixels, steps):
    """Every pixel at every step. Returns points of (seconds, PSNR)."""
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**12)
    curve, start = [], now()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = F.mse_loss(predict(model, features), pixels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        if step % max(1, steps // POINTS) == 0 or step == steps:
            curve.append((now() - start, psnr(loss)))
    return curve


def plot(figures, folder):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for color, (name, result) in enumerate(figures["results"].items()):
        for seed, curve in enumerate(result["curves"]):
            label = (
                None if seed else f"{name}: {result['mean_psnr']:.2f} dB in {result['mean_seconds']:.2f} s"
            )
            axes.plot(*zip(*curve, strict=True), color=f"C{color}", alpha=0.7, label=label)
    title = "{} steps on {} x {} pixels, {}".format(figures["steps"], *figures["size"], figures["device"])
    axes.set(xlabel="wall-clock seconds", ylabel="PSNR (dB)", title=title)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "fit_image.png", dpi=120)


def fit(image, options):
    keep_backward_on_this_thread()
    height, width, _ = image.shape
    grid = torch.cartesian_prod(torch.arange(height), torch.arange(width)) / max(height, width)
    features = grid.to(DEVICE) if options.hash_grid else fourier_features(grid)
    makers = grid_builders() if options.hash_grid else builders()
    pixels = image.to(DEVICE).view(-1, 3) / 255
    options.out.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image.numpy()).save(options.out / "fit_image_target.png")
    results = {}
    for name, build in makers.items():
        start = now()
        train(build(0), features, pixels, 1)  # Compiling and loading kernels is reported apart.
        result = results[name] = {"warm_up_seconds": now() - start, "curves": [], "psnr": []}
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            model = build(seed)
            result["curves"].append(train(model, features, pixels, options.steps))
            if name == "mlpfuse":
                result["backend"] = backend_of(model)
            result["psnr"].append(score(model, features, pixels))
        result["mean_psnr"] = statistics.mean(result["psnr"])
        result["mean_seconds"] = statistics.mean(curve[-1][0] for curve in result["curves"])
        line = "{:>10}: {mean_psnr:.2f} dB in {mean_seconds:.2f} s, after {warm_up_seconds:.1f} s of warm-up"
        print(line.format(name, **result))
        picture = (predict(model, features).detach().clamp(0, 1) * 255).round().byte().cpu()
        picture = Image.fromarray(picture.view(image.shape).numpy())
        picture.save(options.out / f"fit_image_{name}.png")

    torch.save(model.state_dict(), options.out / "fit_image.pt")
    peer = next(iter(makers))
    plain = makers[peer](0)
    plain.load_state_dict(torch.load(options.out / "fit_image.pt"))
    reloaded, gap = score(plain, features, pixels), result["mean_psnr"] - results[peer]["mean_psnr"]
    against = f", and is {gap:+.2f} dB from {peer} over {options.seeds} seeds" if peer != "mlpfuse" else ""
    print(f"mlpfuse trained on {result['backend']}{against}.")
    print(f"Its last checkpoint scores {result['psnr'][-1]:.2f} dB, and {reloaded:.2f} dB loaded by {peer}.")
    return {"size": (width, height), "steps": options.steps, "results": results, "reloaded_psnr": reloaded}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="default: matplotlib's photo of Grace Hopper")
    parser.add_argument("--size", type=positive, default=1024 if GPU else 8, help="resize its longer side")
    parser.add_argument("--steps", type=positive, default=500 if GPU else 5)
    parser.add_argument("--seeds", type=positive, default=3 if GPU else 1)
    parser.add_argument("--hash-grid", action="store_true", help="encode positions by a hash grid")
    parser.add_argument("--redraw", type=Path, metavar="JSON", help="only plot the figures of an earlier run")
    options = parser.parse_args()
    if options.redraw:
        plot(json.loads(options.redraw.read_text()), options.out)
    else:
        try:
            image = photo(options.size, options.image)
        except OSError as error:
            parser.error(f"cannot read the image: {error}")
        plot(save(options.out, "fit_image", fit(image, options)), options.out)
        print(f"Pictures and the plot are in {options.out}")
