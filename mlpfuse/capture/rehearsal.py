"""Runs a call on a copy of the model, so that nothing of the user's changes."""

from __future__ import annotations

import contextlib
import logging
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from mlpfuse.capture import install
from mlpfuse.capture.copying import copy_call
from mlpfuse.capture.variant import Policy

Result = TypeVar("Result")
Call = Callable[[], object]  # Calls the copy of a model with the copies of its arguments.

#: Beyond these sizes the model is first tried on tensors without storage, which takes a second to set up.
_LARGE_INPUT, _LARGE_MODEL = 2**16, 2**24


class Request(NamedTuple):
    model: nn.Module
    args: object  # A tuple, or one argument.
    kwargs: Mapping[str, object] | None = None
    method: str = "__call__"


def rehearse(request: Request, policy: Policy, use: Callable[[nn.Module, Call], Result]) -> Result:
    """Give ``use`` a copy of the model that is optimized by this policy, and a function that calls it."""

    def run(copy_tensor: Callable[[Tensor], Tensor], context: AbstractContextManager[object]) -> Result:
        replica, (own_args, own_kwargs) = copy_call(model, inputs, copy_tensor)

        def call() -> object:
            return getattr(replica, method)(*own_args, **own_kwargs)

        with same_random_state(given + weights), context:
            if any(map(nn.parameter.is_lazy, replica.parameters())):
                call()  # Lazy layers learn their widths from it.
            install.install(replica, policy)
            return use(replica, call)

    def share_weights(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, nn.Parameter) else clone(tensor)

    model, args, kwargs, method = request
    inputs = (tuple(args) if isinstance(args, (tuple, list)) else (args,), dict(kwargs or {}))
    given = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    weights = [param for param in model.parameters() if not nn.parameter.is_lazy(param)]
    device = weights[0].device if weights else torch.device("meta")
    if device.type != "meta" and any(tensor.is_meta for tensor in given):
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError("the model has lazy layers; call it once first, or give a real input")
        return run(*_without_storage(device))
    large_model = sum(weight.numel() for weight in weights) > _LARGE_MODEL
    if large_model or sum(tensor.numel() for tensor in given) > _LARGE_INPUT:
        with contextlib.suppress(Exception):  # Code that looks at values needs real ones.
            return run(*_without_storage(device))
    return run(share_weights if large_model else clone, contextlib.nullcontext())


def _without_storage(
    device: torch.device,
) -> tuple[Callable[[Tensor], Tensor], AbstractContextManager[object]]:
    """Tensors on ``meta`` are taken to be on ``device``."""
    from torch._subclasses import fake_tensor

    mode, log = (
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True),
        logging.getLogger(fake_tensor.__name__),
    )

    def fake(tensor: Tensor) -> Tensor:
        if not tensor.is_meta or device.type == "meta":
            return mode.from_tensor(tensor)
        with mode:
            blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
            return blank.requires_grad_(tensor.requires_grad)

    @contextlib.contextmanager
    def running() -> Iterator[None]:
        before, log.disabled = log.disabled, True  # It would print each error before raising it.
        try:
            with mode:
                yield
        except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException) as error:
            raise RuntimeError(f"{error.func} needs values; give a real input that fits in memory") from None
        finally:
            log.disabled = before

    return fake, running()


def clone(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copy, tensor.requires_grad)
    # A tensor that is no leaf may be changed in place, and its copy must allow the same.
    copy.requires_grad_(tensor.requires_grad)
    return copy if tensor.is_leaf else copy.clone()


@contextlib.contextmanager
def same_random_state(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Of Python, numpy, the CPU and the GPUs that hold these tensors."""
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy.random.get_state() if numpy else None
    try:
        with torch.random.fork_rng({t.device.index for t in tensors if t.is_cuda}, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)
