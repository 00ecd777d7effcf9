"""The CUDA kernels compile for Hopper, with or without one at hand."""

import re
from dataclasses import replace

import pytest

from mlpfuse.autotune.block_shapes import encoder_layer
from mlpfuse.backends.cuda import nvrtc
from mlpfuse.backends.cuda.chain.configs import plan
from mlpfuse.backends.cuda.graph import phased, plans
from mlpfuse.backends.device import INTERPRETER
from mlpfuse.ir.activations import Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.workload import PLAIN, Workload
from tests.backends.test_cuda import FITS
from tests.backends.test_cuda_graph import encoded
from tests.blocks import convolution, points, with_member_scales, with_tensor_encodings
from tests.kernels.compile_for import EVERY_ACTIVATION

WIDENED = Chain((Layer(5, 24), Layer(24, 3, True, Activation("exp"))))
WORKLOADS = {
    "slices": Workload.of(FITS["streamed+slices"], "fp16-autocast", training=True),
    "whole": Workload.of(FITS["resident+whole"], "bf16", training=True),
    "fp32 output": Workload.of(WIDENED, "fp16-autocast", training=True).on(WIDENED, output_dtype="fp32"),
    **EVERY_ACTIVATION,
}


def builds(name):
    return plan(WORKLOADS[name], INTERPRETER, PLAIN).builds(PLAIN)[0]


@pytest.mark.parametrize("name", WORKLOADS)
def test_kernels_fit_the_chip_and_keep_their_matmuls_in_the_background(name):
    for build in builds(name).values():
        binary, log = nvrtc.compile_anew(build, b"--ptxas-options=-v")
        assert build.symbol.encode() in binary and build.shared_bytes <= INTERPRETER.shared_memory
        assert "serialized" not in log and "warning" not in log
        assert int(re.search(r"(\d+) bytes spill stores", log)[1]) < 100


GRAPHS = {
    "fp32": Workload.of(Chain.of([63, 256, 3], "gelu"), "fp32", training=True),
    "tf32": Workload.of(encoded(3, 4, "relu"), "tf32"),
    "bf16": Workload.of(encoder_layer(24, 136, rate=0.25), "bf16-autocast", training=True),
    "tensor encodings": Workload.of(with_tensor_encodings(), "tf32"),
    "indices": Workload.of(convolution(20, "silu"), "fp32"),
    "shared layers": Workload.of(with_member_scales(5, 24), "bf16", training=True),
    "members": Workload.of(replace(Graph.of(Chain.of([5, 24, 3])), members=3), "fp16", training=True),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_generated_kernels_do_so_too(name):
    for build in plans.of_workload(GRAPHS[name], INTERPRETER, PLAIN).builds().values():
        _, log = nvrtc.compile_anew(build, b"--ptxas-options=-v")
        assert "serialized" not in log and "warning" not in log
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) < 200


def test_a_binary_is_compiled_once_for_each_source(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    made = []
    monkeypatch.setattr(nvrtc, "compile_anew", lambda build: (made.append(build) or build.plan.encode(), ""))
    first, second = builds("slices")["reduce"], builds("whole")["reduce"]
    assert [nvrtc.binary(one) for one in (first, second, first)] == [
        one.plan.encode() for one in (first, second, first)
    ]
    assert made == [first, second]


def test_an_error_ends_with_its_cause():
    broken = replace(builds("whole")["reduce"], plan="#error no plan\n")
    with pytest.raises(nvrtc.CompileError) as caught:
        nvrtc.compile_anew(broken)
    assert "no plan" in str(caught.value).splitlines()[-1]


def test_the_phases_of_batch_norm_do_so_too():
    plan = phased.plan_of(Workload.of(points([3, 20, 6]), "fp32", training=True), INTERPRETER, PLAIN)
    for phase in (plan.phases.forward[-1], plan.phases.backward[0]):
        _, log = nvrtc.compile_anew(plan.plans[phase].builds()["forward rows 0"], b"--ptxas-options=-v")
        assert "warning" not in log and int(re.search(r"(\d+) bytes stack frame", log)[1]) < 200
