"""A stand-in for tinycudann's native module, with its layout, its fp16 sums and its known faults."""

import functools
import types
from itertools import pairwise

import torch

FORWARD = {
    "None": lambda z: z,
    "ReLU": lambda z: torch.where(z > 0, z, 0),  # NaN becomes 0.
    "LeakyReLU": lambda z: torch.where(z > 0, z, z * 0.01),
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Exponential": torch.exp,
}

#: Each derivative, from the activation's output.
SLOPE = {
    "None": torch.ones_like,
    "ReLU": lambda h: (h > 0).to(h.dtype),
    "LeakyReLU": lambda h: torch.where(h > 0, 1, 0.01).to(h.dtype),
    "Tanh": lambda h: 1 - h * h,
    "Sigmoid": lambda h: h * (1 - h),
    "Exponential": lambda h: h,
}


def pad16(width):
    return -(-width // 16) * 16


def product(a, b, step=16, slices=1):
    """``a @ b`` with fp16 accumulators, rounded after each ``step`` terms. Slices are summed apart."""
    left = a.float().unflatten(1, (-1, step)).transpose(0, 1)
    terms = left @ b.float().unflatten(0, (-1, step))
    sums = [functools.reduce(add, part, 0) for part in terms.tensor_split(slices)]
    return functools.reduce(add, sums, 0)


def add(total, term):
    return (total + term).half()


class Native:
    def __init__(self, library, n_in, n_out, config):
        assert config["n_neurons"] in (16, 32, 64, 128) and config["n_hidden_layers"] >= 1
        assert config["output_activation"] == "None"
        self.library, self.n_in, self.n_out, self.activation = library, n_in, n_out, config["activation"]
        self.widths = [pad16(n_in), *[config["n_neurons"]] * config["n_hidden_layers"], pad16(n_out)]
        self.jit_fusion = False

    def hyperparams(self):
        return {"otype": "NetworkWithInputEncoding", "network": {"otype": self.library.otype}}

    def n_params(self):
        return sum(a * b for a, b in pairwise(self.widths))

    def matrices(self, params):
        shapes = [(b, a) for a, b in pairwise(self.widths)]
        parts = params.detach().split([rows * columns for rows, columns in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def fwd(self, x, params):
        assert x.dtype == torch.float32 and x.is_contiguous() and x.shape[1] == self.n_in
        assert len(x) and len(x) % 256 == 0
        assert params.dtype == torch.float16 and params.is_contiguous() and len(params) == self.n_params()
        self.jit_fusion &= self.library.jit_compiles
        self.library.calls.append(("fwd", len(x), self.jit_fusion))
        values = [torch.nn.functional.pad(x.detach(), (0, self.widths[0] - self.n_in), value=1).half()]
        *hidden, last = self.matrices(params)
        for weight in hidden:
            values.append(FORWARD[self.activation](product(values[-1], weight.T)))
        out = product(values[-1], last.T)
        if self.jit_fusion:
            out[:, self.n_out :] = torch.nan  # JIT leaves the padding unwritten.
        return (values if x.requires_grad or params.requires_grad else None), out

    def bwd(self, values, x, params, out, grad):
        assert values is not None, "fwd ran in inference mode"
        assert grad.dtype == torch.float16 and grad.is_contiguous() and grad.shape == out.shape
        self.library.calls.append(("bwd", len(x), self.jit_fusion))
        grads = []
        for index, weight in reversed(list(enumerate(self.matrices(params)))):
            order = (256, 1) if self.jit_fusion else (16, max(1, len(x) // 4096))
            grads.insert(0, product(grad.T, values[index], *order).view(-1))
            grad = product(grad, weight)
            if index:
                wrong = FORWARD[self.activation](values[index])
                grad = grad * SLOPE[self.activation](wrong if self.jit_fusion else values[index])
        grad_x = grad[:, : self.n_in].float().contiguous()
        return (grad_x if x.requires_grad else None), (torch.cat(grads) if params.requires_grad else None)


def library(*, otype="FullyFusedMLP", jit_compiles=True):
    """A module to stand in ``sys.modules``. Its ``calls`` lists each launch."""
    module = types.ModuleType("tinycudann")
    module.otype, module.jit_compiles, module.calls = otype, jit_compiles, []
    module.supports_jit_fusion = lambda: True
    module.Network = lambda *args: types.SimpleNamespace(native_tcnn_module=Native(module, *args))
    return module
