"""What the examples share: arguments, timing, error and saving. Nothing here is needed to use mlpfuse."""

import argparse
import json
import math
import os
import statistics
import time
from pathlib import Path

import torch

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")

if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # With force=True the kernels then run, slowly, on the CPU.


def arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for results (default: out)")
    return parser


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def now():
    """The wall clock, once the GPU has caught up."""
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(step, count=1):
    start = now()
    for _ in range(count):
        step()
    return (now() - start) / count


def microseconds(steps, rounds=7, sample_seconds=0.02):
    """The median time of each named step. They take turns, so that drift hits all alike."""
    counts = {}
    for name, step in steps.items():
        step()
        counts[name] = max(1, round(sample_seconds / seconds(step)))
    samples = [{name: seconds(step, counts[name]) for name, step in steps.items()} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(sample[name] for sample in samples) for name in steps}


def peak_bytes(step):
    """The most that a step adds to PyTorch's memory."""
    if not GPU:
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def relative_error(value, exact):
    return ((value.double() - exact.double()).norm() / exact.double().norm()).item()


def psnr(squared_error):
    return -10 * math.log10(squared_error.item())


def photo(size, path=None):
    """Bytes as (height, width, 3), with ``size`` on the longer side. By default it shows Grace Hopper."""
    import numpy as np
    from matplotlib import cbook
    from PIL import Image, ImageOps

    image = Image.open(path or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    image = ImageOps.contain(ImageOps.exif_transpose(image).convert("RGB"), (size, size))
    return torch.from_numpy(np.array(image))


def keep_backward_on_this_thread():
    """Handing it to autograd's own thread can cost more than a small model's kernels, above all in a VM."""
    torch.autograd.set_multithreading_enabled(False)
    print("Every contestant runs under torch.autograd.set_multithreading_enabled(False).")


def load_tinycudann():
    try:
        import tinycudann
    except Exception as error:  # It raises OSError where there is no GPU.
        print(f"Leaving out tinycudann: {error}")
        return None
    return tinycudann


def save(folder, name, figures):
    """Write the raw figures, with the hardware that they came from."""
    machine = {"device": torch.cuda.get_device_name() if GPU else "CPU", "torch": torch.__version__}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(machine | figures, indent=1) + "\n")
    return machine | figures
