import contextlib
import copy
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import mlpfuse
from mlpfuse.capture.install import state_of
from mlpfuse.cost.decision import Decision, Span
from mlpfuse.ir.reference import DTYPES
from mlpfuse.runtime import describe, dispatcher
from mlpfuse.runtime.arrange import Unsupported, arranged
from mlpfuse.runtime.route import Segment, in_turn


class ReferenceDispatcher(dispatcher.Dispatcher):
    """Computes a graph from its description alone, in torch ops, so that a wrong match shows quickly.

    It declines what the real dispatcher would.
    """

    @torch.compiler.disable
    def __call__(self, *tensors):
        try:
            # In float64 it runs as in fp32, so that tests can tell a wrong match from rounding.
            exact = all(getattr(tensor, "dtype", None) is torch.float64 for tensor in tensors)
            job, _ = describe.call_of(
                self,
                [one.float() for one in tensors] if exact else tensors,
                training=describe.is_training(tensors),
            )
        except Unsupported as reason:
            return self._decline(str(reason))
        self.last = self.predict(tensors)
        self.calls["reference"] += 1
        inputs, first = arranged(self.graph, tensors[: self._count], self.ranks)
        run = in_turn([Segment(part) for part in job if part], None)
        with mock.patch.dict(DTYPES, {"fp32": torch.float64} if exact else {}):
            outputs = run((*inputs, *tensors[self._count :]))
        return outputs if first is self.graph.channels_first else [y.movedim(-1, 1) for y in outputs]

    def predict(self, tensors, gpu=None):
        return Decision((Span(0, len(self.graph.layers), "reference"),), "a test")


@contextlib.contextmanager
def reference_dispatchers():
    with (
        mock.patch.object(dispatcher, "Dispatcher", ReferenceDispatcher),
        mock.patch.object(describe, "check_device", lambda *_: None),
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
