"""An optimized, already-called model beside its untouched twin."""

import contextlib
import copy
import io
import os
import subprocess
import sys
import textwrap
import threading
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import mlpfuse
from mlpfuse.backends import check

ROOT = Path(__file__).parents[2]
N_IN, WIDTH, N_OUT, ROWS = 8, 16, 4, 12

#: Relative L2 distance between the twins: a few roundings in the precision that they compute in.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def sequential(activation=nn.Tanh):
    """The one shape that most tests share, so that few kernels are compiled."""
    return nn.Sequential(
        nn.Linear(N_IN, WIDTH), activation(), nn.Linear(WIDTH, WIDTH), activation(), nn.Linear(WIDTH, N_OUT)
    )


class Net(nn.Module):
    """The same chain, written by hand."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = sequential()[::2]
        self.act = nn.Tanh()

    def chain(self, x):
        return self.last(self.act(self.middle(self.act(self.first(x)))))

    def forward(self, x):
        return self.chain(x)


def net(forward):
    """A subclass of Net with this forward."""
    return type(forward.__name__, (Net,), {"forward": forward})


def fuse(model, **options):
    return mlpfuse.optimize(model, **{"force": True, "backends": ["triton"], **options})


@contextlib.contextmanager
def launches():
    """Lists the kernels launched meanwhile, whatever the model's own report says."""
    from mlpfuse.backends.triton import launch

    seen, this_thread, verify = [], threading.local(), check.verify

    def unseen_verify(*args):  # A kernel is tried out before its first use, which proves nothing here.
        this_thread.verifying = True
        try:
            return verify(*args)
        finally:
            this_thread.verifying = False

    def spy(kind):
        def spied(self, *args, real=kind.launch, **kwargs):
            if not getattr(this_thread, "verifying", False):
                seen.append(self)
            real(self, *args, **kwargs)

        return mock.patch.object(kind, "launch", spied)

    kinds = [launch.Compiled, launch.Interpreted]
    if torch.cuda.is_available():
        from mlpfuse.backends.cuda.launch import Kernel

        kinds.append(Kernel)
    with contextlib.ExitStack() as stack:
        for patch in (*map(spy, kinds), mock.patch.object(check, "verify", unseen_verify)):
            stack.enter_context(patch)
        yield seen


def cotangent(y):
    """An output gradient that differs by element and draws no random numbers. Its sums do not cancel."""
    return torch.arange(y.numel(), device=y.device).sin().add(0.5).view(y.shape).to(y.dtype)


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters()}


def infer(model, x):
    with torch.no_grad():
        return model(x)


def step(model, x, call=None):
    """The output and every gradient. ``call(x)`` stands in for ``model(x)``."""
    model.zero_grad()
    x = x.detach().clone().requires_grad_()
    y = model(x) if call is None else call(x)
    y.backward(cotangent(y))
    return {"output": y.detach(), "input": x.grad, **gradients(model)}


def through(call):
    """A training step through ``call(model, x)``."""
    return lambda model, x: step(model, x, lambda x: call(model, x))


def assert_same(ours, theirs, tolerance=None, where="result"):
    if isinstance(theirs, Mapping):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{index}]")
    elif isinstance(theirs, torch.Tensor):
        facts = [
            (type(t), t.dtype, t.shape, t.device, t.requires_grad) for t in (ours, theirs) if t is not None
        ]
        assert facts[0] == facts[-1] and ours is not None, where
        limit = TOLERANCE.get(theirs.dtype, 0) if tolerance is None else tolerance
        ours, theirs = ours.detach().double(), theirs.detach().double()
        finite = theirs.isfinite()
        assert torch.equal(ours.isfinite(), finite), f"{where} is finite in other places"
        distance, size = (ours[finite] - theirs[finite]).norm().item(), theirs[finite].norm().item()
        assert distance <= limit * size, f"{where} is off by {distance:.2e} in {size:.2e}"
    else:
        assert ours == theirs, where


class Twins:
    def __init__(self, device, build=sequential, *, run=step, fused=True, x=None, tolerance=None, **options):
        torch.manual_seed(0)
        self.device = device
        self.plain = build().to(device)
        self.model = fuse(copy.deepcopy(self.plain), **options)
        self.x = torch.randn(ROWS, N_IN, device=device) if x is None else x
        self.agree(run, fused=fused, tolerance=tolerance)

    def change(self, change):
        for model in (self.plain, self.model):
            torch.manual_seed(1)
            change(model)

    def replace(self, derive):
        self.plain, self.model = derive(self.plain), derive(self.model)

    def agree(self, run=step, x=None, *, fused=True, tolerance=None):
        """``run(model, x)`` gives the same on both. ``fused=None`` accepts a fused or an unfused run."""
        x = self.x if x is None else x
        torch.manual_seed(2)
        theirs = run(self.plain, x)
        torch.manual_seed(2)
        with launches() as seen:
            ours = run(self.model, x)
        assert_same(ours, theirs, tolerance)
        assert fused is None or bool(seen) == fused, f"{len(seen)} kernels were launched"
        return ours

    def agree_always(self, x=None, *, fused=True, tolerance=None):
        """In training and in inference."""
        for run in (step, infer):
            self.agree(run, x, fused=fused, tolerance=tolerance)

    def fail_alike(self, run, x):
        errors = []
        for model in (self.plain, self.model):
            try:
                run(model, x)
            except Exception as error:
                errors.append((type(error), str(error)))
        assert len(errors) == 2 and errors[0] == errors[1], errors


def python(source, *args, **environment):
    """Run source in a new process that can import the tests, and return what it prints."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def saved_and_loaded(value, weights_only=False):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
