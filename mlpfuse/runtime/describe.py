"""From the tensors of a call, and the modes around it, to a workload and a layout."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from mlpfuse import private
from mlpfuse.backends.device import interpreting
from mlpfuse.cost.decision import Decision
from mlpfuse.ir.graph import Graph
from mlpfuse.ir.reference import tf32_enabled
from mlpfuse.ir.saving import cut, exposed_activation
from mlpfuse.ir.workload import DType, Layout, Precision, Workload, storage
from mlpfuse.options import Options

NAMES: dict[torch.dtype, DType] = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

#: Assumed where the row count depends on the data.
UNKNOWN_ROWS = 2**16
#: A tile stays within one plane, so smaller planes leave most of it idle.
LEAST_PLANE = 256

InputKind = Literal["dense", "aligned", "strided"]

HEADS = "in training each head must be differentiated on its own"
_ONE_CHANNEL = "after a channels-last tensor of one channel, the memory format is PyTorch's to choose"


class Unsupported(Exception):
    """The call goes to the original layers. The message is the reason, for the report."""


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


def positions(x: Tensor, channels_first: bool) -> tuple[int, ...]:
    """The shape without the features."""
    return (x.shape[0], *x.shape[2:]) if channels_first else tuple(x.shape[:-1])


def arranged(template: Graph, inputs: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """Views of the inputs with their dimensions as the kernels take them, and whether channels come first."""
    as_rows = template.channels_first and all(map(_stays_channels_last, inputs))
    first = template.channels_first and not as_rows
    if any(x.dim() < 1 + first or x.layout != torch.strided or x.is_nested for x in inputs):
        raise Unsupported("an input is sparse, nested or has too few dimensions")
    if first and any(x.dim() > 3 and x.shape[1] == x.stride(1) == 1 for x in inputs):
        raise Unsupported(_ONE_CHANNEL)
    found = [x.movedim(1, -1) for x in inputs] if as_rows else list(inputs)
    for at, x in enumerate(found):
        if at and positions(x, first) != positions(found[0], first):
            raise Unsupported("its inputs differ in shape, and broadcasting is not fused")
        if not x.is_contiguous() and _shows_its_order(template, at, x):
            raise Unsupported("an input is permuted, as the output would then be; make it contiguous")
    return found, first


def _stays_channels_last(x: Tensor) -> bool:
    """Such a tensor is rows already. PyTorch goes by all strides, even those of dimensions of size 1."""
    if x.dim() < 4 or x.is_contiguous() or (x.is_cuda and not torch.backends.cudnn.enabled):
        return False
    rows = x.movedim(1, -1)
    return all(stride == math.prod(rows.shape[at + 1 :]) for at, stride in enumerate(rows.stride()))


def _shows_its_order(graph: Graph, at: int, x: Tensor) -> bool:
    """Whether the order of an input's dimensions in memory would show in the strides of an output."""
    resets = ("linear", "layer_norm") if x.dim() <= 3 or not graph.channels_first else ()
    if all(graph.ops[user].kind in resets for user in graph.users[at]):
        return False
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if stride and size > 1]
    return any(outer < inner for outer, inner in pairwise(strides))


def check_plane(plane: int, options: Options) -> None:
    if not options.force and (plane < LEAST_PLANE or plane % 8):
        raise Unsupported(
            f"convolutions gain only where the positions are {LEAST_PLANE} or more, and a multiple of 8"
        )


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
    graph = replace(template.with_inputs(widths), channels_first=channels_first)
    shapes = tuple(tuple(param.shape[:2]) for param in params)
    if graph.flaw() or graph.param_shapes != shapes:
        if shapes != template.param_shapes:
            raise Unsupported("a parameter has changed shape, or fits only by broadcasting")
        expected = " and ".join(map(str, template.sizes[: len(inputs)]))
        raise Unsupported(f"the input does not have {expected} features, or fits only by broadcasting")
    if any(
        param.dim() > 2 and not (template.channels_first and set(param.shape[2:]) == {1}) for param in params
    ):
        raise Unsupported("a parameter has changed shape")
    if channels_first and any(param.dim() > 3 and param.stride(-1) != 1 for param in params):
        raise Unsupported("the weights are channels-last and the input is not")
    if template.channels_first and not channels_first and 1 in graph.sizes:
        raise Unsupported(_ONE_CHANNEL)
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
    template, options, ranks = site.graph, site.options, site.ranks
    inputs, params = tensors[: template.input_count], tensors[template.input_count :]
    for tensor in tensors:
        if tensor.dtype not in NAMES:
            name = str(tensor.dtype).removeprefix("torch.")
            raise Unsupported(f"{name} is not fused; use float32, float16 or bfloat16")
    if len({param.dtype for param in params}) > 1:
        raise Unsupported("the layers' parameters have different dtypes; cast them to one")
    if ranks and inputs[0].dim() not in ranks:
        raise Unsupported(f"its ops act on the features only with {' or '.join(map(str, ranks))} dimensions")
    may_round = not template.channels_first or convolves_in_tf32()
    precision, baseline, autocast = _precisions(inputs[0], options, on_gpu=on_gpu, tf32=may_round)
    graph = sized(template, tensors, channels_first=channels_first).under(autocast and on_gpu)
    dtypes = tuple(NAMES[x.dtype] for x in inputs)
    workload = Workload(graph, precision, baseline, dtypes, NAMES[params[0].dtype], training)
    fed = {workload.dtypes[graph.ops[at].args[0]] for at in graph.where("linear")}
    if not autocast and {*fed, *dtypes} != {workload.param_dtype}:
        raise Unsupported("the input and the parameters have different dtypes")
    return (
        _for_training(workload, [one.requires_grad for one in tensors]) if training else Job(workload, None)
    )


def call_of(
    site: Site, tensors: Sequence[Tensor], *, training: bool, gpu: str | None = None
) -> tuple[Job, int]:
    """The job and the rows of a call that is not run. Its tensors may be fake, with symbolic sizes."""
    if private.MISSING:
        raise Unsupported(private.MISSING)
    if gpu is None:
        check_device(tensors, site.options)
    inputs, first = arranged(site.graph, tensors[: site.graph.input_count])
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
        raise Unsupported("running statistics need gradients")
    if len(graph.outputs) > 1:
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
    """With channels first, ``kind`` is "strided" where the planes' rows are not aligned."""
    graph = workload.graph
    tensors = tensors[: len(graph.trainable)]
    params = tensors[graph.input_count :]
    for param in params:
        if sum((size - 1) * step for size, step in zip(param.shape, param.stride(), strict=True)) >= 2**31:
            raise Unsupported("a parameter is a view that spans over 2^31 elements")
    contiguous = all(param.is_contiguous() for param in params)
    needs = tuple(tensor.requires_grad for tensor in tensors)
    return Layout(
        input=kind if graph.channels_first or (workload.is_chain and not workload.training) else "dense",
        param_strides=None if contiguous else tuple(param.stride()[:2] for param in params),
        params_aligned=not any(param.data_ptr() % 16 for param in params),
        needs_grad=needs if workload.training and needs != graph.trainable else None,
    )
