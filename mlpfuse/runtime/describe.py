"""From the tensors of a call, and the modes around it, to a workload and a layout."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.backends.autograd import UNORDERED
from mlpfuse.backends.device import interpreting
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.reference import tf32_enabled
from mlpfuse.ir.saving import cut, exposed_activation
from mlpfuse.ir.workload import INDEX, DType, Layout, Precision, Workload, storage
from mlpfuse.options import Options
from mlpfuse.runtime.arrange import ONE_CHANNEL, Unsupported, arranged, positions

NAMES: dict[torch.dtype, DType] = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

#: Assumed where the row count depends on the data.
UNKNOWN_ROWS = 2**16
#: A tile stays within one plane, so smaller planes leave most of it idle.
LEAST_PLANE = 256

InputKind = Literal["dense", "aligned", "strided"]

HEADS = "in training each head must be differentiated on its own"


class Site:
    """A place in a model where a graph runs, on inputs of one of ``ranks`` if that has any."""

    def __init__(self, graph: Graph, options: Options, ranks: tuple[int, ...] = ()) -> None:
        self.graph, self.options, self.ranks = graph, options, ranks
        self.last: Decision | None = None  # For the report.


class Job(NamedTuple):
    """What a call asks for."""

    workload: Workload
    tail: Workload | None  # Ops that follow, and that PyTorch must run.


def is_training(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def check_device(tensors: Sequence[Tensor], options: Options) -> None:
    x = tensors[0]
    if any(tensor.device != x.device for tensor in tensors):
        raise Unsupported("the input and the parameters are on different devices")
    if not (x.is_cuda or (x.is_cpu and options.force and interpreting())):
        raise Unsupported(f"the tensors are on {x.device.type}; fused kernels need a CUDA device")


def convolves_in_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def check_plane(plane: int, options: Options) -> None:
    if not options.force and plane < LEAST_PLANE:
        raise Unsupported(f"convolutions gain only where the positions are {LEAST_PLANE} or more")


def is_ragged(x: Tensor) -> bool:
    return bool(math.prod(x.shape[2:]) % 8 != 0)  # Dynamo guards on this.


def input_kind(x: Tensor) -> InputKind:
    """How a chain's input lies. One that must be copied counts as dense."""
    try:
        rows = x.view(-1, x.shape[-1])
    except RuntimeError:  # Its rows have no one stride.
        return "dense"
    if x.is_neg():
        return "dense"
    if rows.data_ptr() % 16 or rows.stride(1) != 1:
        return "strided"
    return "dense" if rows.is_contiguous() else "strided" if rows.stride(0) % 8 else "aligned"


def sized(template: Graph, tensors: Sequence[Tensor], *, channels_first: bool) -> Graph:
    """The graph with the widths of this call's inputs, which ``arranged`` gave."""
    inputs, params = tensors[: template.input_count], tensors[template.input_count :]
    widths = [int(x.shape[1 if channels_first else -1]) for x in inputs]
    ragged = channels_first and is_ragged(inputs[0])
    graph = replace(template.with_inputs(widths), channels_first=channels_first, ragged=ragged)
    rank = 3 if template.members else 2
    shapes = tuple(tuple(param.shape[:rank]) for param in params)
    if graph.flaw() or graph.given_shapes != shapes:
        if shapes != template.given_shapes:
            raise Unsupported("a parameter has changed shape, or fits only by broadcasting")
        expected = " and ".join(map(str, template.sizes[: len(inputs)]))
        raise Unsupported(f"the input does not have {expected} features, or fits only by broadcasting")
    if any(
        param.dim() > rank and not (template.channels_first and set(param.shape[2:]) == {1})
        for param in params
    ):
        raise Unsupported("a parameter has changed shape")
    if channels_first and any(param.dim() > 3 and param.stride(-1) != 1 for param in params):
        raise Unsupported("the weights are channels-last and the input is not")
    owners = (template.ops[at].kind for at, _ in template.param_names)
    if any(
        kind == "member_affine" and not one.is_contiguous() for kind, one in zip(owners, params, strict=True)
    ):
        raise Unsupported("a per-member scale is permuted, as the output could then be; make it contiguous")
    if template.pool and not channels_first:
        raise Unsupported("a maximum or a mean over points is not fused for a channels-last input")
    if template.channels_first and not channels_first and 1 in graph.sizes:
        raise Unsupported(ONE_CHANNEL)
    return graph.without_expected_widths()


def _precisions(
    x: Tensor, options: Options, *, on_gpu: bool, tf32: bool
) -> tuple[Precision, Precision, bool]:
    """That of the fused matmuls, that of PyTorch's, and whether autocast is on."""
    kind = x.device.type if x.device.type == "cuda" or torch.is_autocast_enabled("cpu") else "cuda"
    autocast = torch.is_autocast_enabled(kind) and (kind == "cpu" or on_gpu)
    dtype = NAMES[torch.get_autocast_dtype(kind) if autocast else x.dtype]
    rounds = tf32 and on_gpu and tf32_enabled() and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    baseline: Precision = "tf32" if dtype == "fp32" and rounds else dtype
    lowered = options.precision != "auto" and dtype == "fp32"
    return cast(Precision, options.precision) if lowered else baseline, baseline, autocast


def job_of(
    site: Site, tensors: Sequence[Tensor], *, channels_first: bool, training: bool, on_gpu: bool
) -> Job:
    """What PyTorch would compute here. Calls that it would reject are left to it, for its own error."""
    template, options = site.graph, site.options
    inputs, params = tensors[: template.input_count], tensors[template.input_count :]
    params = [one for at, one in enumerate(params, len(inputs)) if at not in template.written]
    floats = [*(x for op, x in zip(template.ops, inputs, strict=False) if op.holds != "indices"), *params]
    for tensor in floats:
        if tensor.dtype not in NAMES:
            name = str(tensor.dtype).removeprefix("torch.")
            raise Unsupported(f"{name} is not fused; use float32, float16 or bfloat16")
    if len({param.dtype for param in params}) > 1:
        raise Unsupported("the layers' parameters have different dtypes; cast them to one")
    may_round = not template.channels_first or convolves_in_tf32()
    precision, baseline, autocast = _precisions(floats[0], options, on_gpu=on_gpu, tf32=may_round)
    graph = sized(template, tensors, channels_first=channels_first).under(autocast and on_gpu)
    dtypes = tuple(NAMES.get(x.dtype, INDEX) for x in inputs)
    workload = Workload(graph, precision, baseline, dtypes, NAMES[params[0].dtype], training)
    fed = {workload.dtypes[graph.ops[at].args[0]] for at in graph.where("linear")}
    if not autocast and {*fed, *dtypes} - {INDEX} != {workload.param_dtype}:
        raise Unsupported("the input and the parameters have different dtypes")
    needs, sums = [training and one.requires_grad for one in tensors], graph.where("index_add")
    if any(workload.dtypes[at] != workload.dtypes[graph.ops[at].args[-1]] for at in sums):
        raise Unsupported("the rows that are summed by index differ in dtype from their table")
    if (sums or graph.scatters(needs)) and torch.are_deterministic_algorithms_enabled():
        raise Unsupported(UNORDERED)
    return _for_training(workload, needs) if training else Job(workload, None)


def call_of(
    site: Site, tensors: Sequence[Tensor], *, training: bool, gpu: str | None = None
) -> tuple[Job, int]:
    """The job and the rows of a call that is not run. Its tensors may be fake, with symbolic sizes."""
    if private.MISSING:
        raise Unsupported(private.MISSING)
    if gpu is None:
        check_device(tensors, site.options)
    inputs, first = arranged(site.graph, tensors[: site.graph.input_count], site.ranks)
    given, on_gpu = (*inputs, *tensors[len(inputs) :]), gpu is not None or tensors[0].is_cuda
    job = job_of(site, given, channels_first=first, training=training, on_gpu=on_gpu)
    shape = positions(inputs[0], first)
    if first:
        check_plane(private.size_hint(math.prod(shape[1:])) or 0, site.options)
    if (rows := private.size_hint(math.prod(shape))) == 0:
        raise Unsupported("the input has no rows")
    return job, rows or UNKNOWN_ROWS


def _for_training(workload: Workload, needs: Sequence[bool]) -> Job:
    graph, tail = workload.graph, None
    if any(need and not possible for need, possible in zip(needs, graph.trainable, strict=True)):
        raise Unsupported("running statistics, or the frequencies of an encoding, need gradients")
    if graph.has_heads:
        raise Unsupported(HEADS)
    if (at := exposed_activation(graph)) is not None:
        if not (parts := cut(workload, at)):
            raise Unsupported(
                "in training a masked or gated sigmoid, tanh or exp at the end is left to PyTorch"
            )
        workload, tail = parts
    if not any(needs[: len(workload.graph.trainable)]):
        raise Unsupported("only the ops after its last activation are trained")
    if workload.is_chain:  # The input is cast first, as autocast does, and that copy is saved.
        workload = replace(workload, input_dtypes=(storage(workload.baseline),))
    return Job(workload, tail)


def layout_of(workload: Workload, tensors: Sequence[Tensor], kind: InputKind) -> Layout:
    graph = workload.graph
    tensors = tensors[: len(graph.trainable)]
    params = tensors[graph.input_count :]
    for param in params:
        if sum((size - 1) * step for size, step in zip(param.shape, param.stride(), strict=True)) >= 2**31:
            raise Unsupported("a parameter is a view that spans over 2^31 elements")
    contiguous = all(param.is_contiguous() for param in params)
    needs = tuple(tensor.requires_grad for tensor in tensors)
    return Layout(
        input=kind if workload.is_chain and not workload.training else "dense",
        param_strides=None
        if contiguous
        else tuple(param.stride()[: 2 + bool(graph.members)] for param in params),
        params_aligned=not any(private.has_storage(param) and param.data_ptr() % 16 for param in params),
        needs_grad=needs if workload.training and needs != graph.trainable else None,
    )
