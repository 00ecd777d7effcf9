"""Compiles kernels for a GPU without having it. Run as a program, since the interpreter must be off."""

import json
import sys

from mlpfuse.autotune.block_shapes import gated
from mlpfuse.backends.device import Gpu
from mlpfuse.backends.triton.backend import BACKEND as TRITON
from mlpfuse.backends.triton.backend import builds_of
from mlpfuse.backends.triton.launch import DoesNotFit
from mlpfuse.ir.activations import ACTIVATIONS, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.workload import Workload

#: The most shared memory that one block may have, by compute capability.
SHARED_MEMORY = {"80": 166912, "86": 101376, "89": 101376, "90": 232448, "100": 232448, "120": 101376}

_LAYERS = tuple(Layer(16, 16, True, Activation.of(kind)) for kind in list(ACTIVATIONS)[1:])
#: In two chains, since one kernel takes 12 layers.
EVERY_ACTIVATION = {f"activations {half}": Workload.of(Chain(_LAYERS[half::2])) for half in (0, 1)}
WORKLOADS = {
    "field, training": Workload.of(Chain.of([32, 64, 64, 3]), "bf16-autocast", training=True),
    "block, training": Workload.of(Chain.of([128, 512, 128], "gelu"), "fp16", training=True),
    "wide256, training": Workload.of(Chain.of([64, 256, 256, 16]), "fp16-autocast", training=True),
    "wide ends": Workload.of(Chain.of([300, 100, 257], "elu"), "tf32"),
    "wide128, strict": Workload.of(Chain.of([64, 128, 128, 16]), "fp32"),
    "gated, training": Workload.of(gated(64, 344, wrapped=True), "bf16-autocast", training=True),
    **EVERY_ACTIVATION,
    "layered, training": Workload.of(
        Chain((Layer(256, 256, True, Activation("tanh")),)), "fp32", training=True
    ),
}


def workloads_for(arch):
    """GPUs before Hopper and sm_120 get the same code, and cover all between them."""
    names = list(WORKLOADS)
    shares = {"80": names[::4], "86": names[2::4], "89": names[1::4], "120": names[3::4], "100": names[2:3]}
    return {name: WORKLOADS[name] for name in shares.get(arch, names)}


def first_that_fits(workload, gpu, layered):
    """The shared memory of each kernel, and whether all of the products are on tensor cores."""
    for name in ["layered"] if layered else TRITON.configs(workload, gpu):
        try:
            binaries = {role: build.compile(gpu) for role, build in builds_of(workload, gpu, name).items()}
        except DoesNotFit:
            continue
        return {role: [one.metadata.shared, "mma" in one.asm["ptx"]] for role, one in binaries.items()}
    return None


if __name__ == "__main__":
    arch = sys.argv[1]
    gpu = Gpu(f"sm_{arch}", divmod(int(arch), 10), 100, 2**34, SHARED_MEMORY[arch])
    print(
        json.dumps(
            {
                name: first_that_fits(workload, gpu, "layered" in name)
                for name, workload in workloads_for(arch).items()
            }
        )
    )
