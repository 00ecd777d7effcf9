import contextlib
import copy
from collections import Counter
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import mlpfuse
from mlpfuse.backends.blocks import reference
from mlpfuse.capture.install import state_of
from mlpfuse.cost.decision import Decision, Span
from mlpfuse.ir.reference import run_chain
from mlpfuse.runtime import block_dispatcher, describe_block, dispatcher
from mlpfuse.runtime.describe import Unsupported


class ReferenceDispatcher:
    """Computes a chain from its description alone, in torch ops, so that a wrong match shows quickly."""

    def __init__(self, chain, options, *, widens=False):
        self.chain, self.calls, self.last = chain, Counter(), None

    def __call__(self, x, *params):
        if tuple(param.shape for param in params) != self.chain.param_shapes:
            return None
        self.last = self.predict(x, params)
        self.calls["reference"] += 1
        return run_chain(self.chain, x, params)

    def predict(self, x, params, gpu=None, *, training=False):
        return Decision((Span(0, len(self.chain.layers), "reference"),), "a test")


class ReferenceBlockDispatcher(block_dispatcher.BlockDispatcher):
    """The same for a block. It declines what the real dispatcher would."""

    def __call__(self, *tensors):
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        try:
            workload, tensors, _ = describe_block.call_of(
                self.chain, self.ranks, tensors, self.options, training=training, on_gpu=False
            )
        except Unsupported as reason:
            return self._decline(str(reason))
        self.last = Decision((Span(0, len(self.chain.layers), "reference"),), "a test")
        self.calls["reference"] += 1
        outputs = reference.run_workload(workload, tensors, reference.draw_masks(workload, tensors[0]))
        return (
            outputs
            if workload.chain.channels_first is self.chain.channels_first
            else [y.movedim(-1, 1) for y in outputs]
        )


@contextlib.contextmanager
def reference_dispatchers():
    with (
        mock.patch.object(dispatcher, "Dispatcher", ReferenceDispatcher),
        mock.patch.object(block_dispatcher, "BlockDispatcher", ReferenceBlockDispatcher),
    ):
        yield


class Net(nn.Module):
    """Layers ``a``, ``b`` and ``c``, used as a function of ``(self, ...)`` says."""

    def __init__(self, body, **members):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def mlp(*widths, act=nn.ReLU):
    widths = widths or (8, 16, 16, 4)
    parts = [part for i in range(len(widths) - 1) for part in (nn.Linear(widths[i], widths[i + 1]), act())]
    return nn.Sequential(*parts[:-1])


def twins(model, **options):
    """The model, optimized, and an untouched copy."""
    plain = copy.deepcopy(model)
    return mlpfuse.optimize(model, **{"force": True, **options}), plain


def fused_calls(model):
    """For each chain that ran fused, how often."""
    counts = {
        e.layers: sum(e.calls.values()) - e.calls.get("torch", 0) for e in mlpfuse.activity(model).chains
    }
    return {layers: count for layers, count in counts.items() if count}


def reasons(model):
    return " | ".join(entry.reason for entry in mlpfuse.activity(model).chains)


def traces(module, method="forward"):
    return len(state_of(module).variants[method])


def outcome(model, args, kwargs=None, *, gradients=True):
    """Everything that a call gives or changes: outputs, gradients, its inputs and the random state."""
    args = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
    torch.manual_seed(1)
    outputs = [leaf for leaf in tree_leaves(model(*args, **(kwargs or {}))) if isinstance(leaf, torch.Tensor)]
    result = {"outputs": outputs, "random": torch.rand(1)}
    result["inputs"] = [arg for arg in args if isinstance(arg, torch.Tensor)]
    live = [output for output in outputs if output.requires_grad]
    if gradients and live:
        params = [param for param in model.parameters() if param.requires_grad]
        weights = [torch.randn(output.shape).to(output) for output in live]
        result["gradients"] = torch.autograd.grad(
            live, params, weights, materialize_grads=True, allow_unused=True
        )
    return result


def agree(model, plain, *args, **kwargs):
    torch.testing.assert_close(
        outcome(model, args, kwargs), outcome(plain, args, kwargs), rtol=1e-4, atol=1e-5
    )
