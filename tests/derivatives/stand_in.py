"""A backend of torch ops that stands in for the CUDA kernels, and a spy on the programs of either."""

import contextlib
from unittest import mock

import torch

from mlpfuse.backends.derivatives import autograd
from mlpfuse.backends.protocol import Recalled, Runner, contract_limit
from mlpfuse.ir import reference
from mlpfuse.ir.reference import DTYPES
from mlpfuse.ir.workload import PLAIN


class FirstOrder(Runner):
    def __init__(self, workload, layout):
        super().__init__(workload, layout)
        self.reads = tuple(range(len(self.needs) + len(workload.graph.where("dropout"))))

    def forward(self, tensors):
        return reference.run(self.workload, tensors), ()

    def backward(self, grads, read, saved):
        leaves = [one.detach().requires_grad_(one.is_floating_point()) for one in read]
        with torch.enable_grad():
            wanted = [one for one, need in zip(leaves, self.needs, strict=False) if need]
            found = iter(torch.autograd.grad(self.forward(leaves)[0], wanted, grads))
        return [next(found) if need else None for need in self.needs]

    def recall(self, tensors, saved):
        return Recalled({})


class StandIn:
    """Its programs evaluate each primitive's reference in float64."""

    name, revision, runs_blocks, runs_derivatives = "cuda", 1, True, True

    def __init__(self):
        self.compiled, self.gain = [], 1.0

    def missing(self):
        return None

    def refusal(self, workload, gpu):
        return None

    def configs(self, workload, gpu):
        return ("graph",)

    def error_limit(self, workload, torch_error, *, gradient):
        return contract_limit(torch_error)

    def prepare(self, workload, device, config, layout=PLAIN):
        return FirstOrder(workload, layout)

    def program_refusal(self, graph, precision, gpu):
        return None

    def program(self, graph, precision, input_dtypes, output_dtypes, device):
        self.compiled.append(graph)

        def run(tensors):
            assert [one.dtype for one in tensors] == [DTYPES.get(one, torch.bool) for one in input_dtypes]
            assert all(one.is_contiguous() and not one.data_ptr() % 16 for one in tensors)
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                wide = [one if one.dtype is torch.int64 else one.double() for one in tensors]
                found = reference.evaluate(graph, wide, [torch.float64] * len(graph.ops))
                pairs = zip(found, output_dtypes, strict=True)
                return [(one * self.gain).to(DTYPES[dtype]).contiguous() for one, dtype in pairs]

        return run


@contextlib.contextmanager
def programs():
    """Lists the derivatives that run meanwhile as compiled programs, with None for each run by torch ops."""
    seen, through_torch = [], autograd._through_torch

    def spied_compute(derivative, values, family):
        program = family.watcher.program_for(derivative, family.batch)
        seen.append(program and derivative)
        return program(values) if program else derivative.in_torch(values)

    def spied_through_torch(*args):
        seen.append(None)
        return through_torch(*args)

    with mock.patch.multiple(autograd, _compute=spied_compute, _through_torch=spied_through_torch):
        yield seen
