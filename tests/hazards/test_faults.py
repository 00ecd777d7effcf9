"""When something around mlpfuse is broken, the model still gives its own result."""

import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import mlpfuse
from mlpfuse import warn
from mlpfuse.backends.tcnn import backend
from tests.hazards.twins import N_IN, Twins, infer, python, sequential


def unseen(width):
    """A chain that no other test has compiled, so that no cache hides the fault."""
    return lambda: nn.Sequential(nn.Linear(N_IN, width), nn.Tanh(), nn.Linear(width, 2))


def test_a_kernel_that_fails_to_compile(device, monkeypatch):
    from mlpfuse.backends.triton import launch

    monkeypatch.setattr(warn, "_warned", set())
    broken = mock.Mock(side_effect=RuntimeError("ptxas fatal"))
    with (
        mock.patch.object(launch.Compiled, "__init__", broken),
        mock.patch.object(launch.Interpreted, "__init__", broken),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        twins = Twins(device, unseen(21), fused=False)
        twins.agree_always(fused=False)
        attempts = broken.call_count
        twins.agree_always(fused=False)
    assert 0 < attempts == broken.call_count, "a failure is remembered"
    assert len(caught) == 1
    (chain,) = mlpfuse.activity(twins.model).chains
    assert chain.backend == "torch" and "ptxas fatal" in chain.reason


def test_a_broken_tinycudann(device, tmp_path, monkeypatch):
    (tmp_path / "tinycudann.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tinycudann", raising=False)
    monkeypatch.setattr(backend, "_library", backend._library.__wrapped__)
    with warnings.catch_warnings(record=True, action="always") as caught:
        Twins(device, backends=None).agree(infer)
        mlpfuse.explain(sequential(), torch.randn(2, N_IN), gpu="h100", precision="fp16")
    assert len(caught) <= 1
    with pytest.raises(RuntimeError, match="undefined symbol"):
        mlpfuse.optimize(sequential(), backends=["tcnn"])


def test_a_cache_that_cannot_be_written(device, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Even root cannot make a folder below a file.
    monkeypatch.setenv("MLPFUSE_CACHE", str(tmp_path / "file" / "cache"))
    x = torch.randn(1 << 18 if device.type == "cuda" else 5, N_IN, device=device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        twins = Twins(device, unseen(22), run=infer, x=x, force=False, fused=None)
        twins.agree(infer, x[:1000], fused=None)
    assert len(caught) <= 1


def test_the_off_switch(device, monkeypatch):
    monkeypatch.setenv("MLPFUSE_DISABLE", "1")
    twins = Twins(device, fused=False)
    twins.agree(infer, fused=False)
    assert type(vars(twins.model)) is dict


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "half"}, "auto.*tf32.*bf16.*fp16"),
        ({"backends": ["cutlass"]}, "triton.*tcnn"),
        ({"profile": "no-such-card"}, "no-such-card"),
    ],
)
def test_wrong_arguments_name_the_valid_choices(options, words):
    model = sequential()
    with pytest.raises(ValueError, match=words):
        mlpfuse.optimize(model, **options)
    assert type(vars(model)) is dict


def test_a_missing_private_call_leaves_the_model_unfused(device):
    reason = python(
        """
        import sys, torch
        from unittest import mock
        with mock.patch.object(torch._C, "_has_storage"):
            del torch._C._has_storage
            import mlpfuse.private
            torch._C._has_storage = None
        from tests.hazards.twins import Twins, infer
        twins = Twins(torch.device(sys.argv[1]), fused=False)
        twins.agree(infer, fused=False)
        print(mlpfuse.explain(twins.model, (twins.x,), force=True).chains[0].reason)
        """,
        device,
    )
    assert "_has_storage" in reason


def test_importing_is_quick_and_leaves_cuda_alone():
    seconds, *loaded = python(
        """
        import sys, time, torch
        before, start = set(sys.modules), time.thread_time()
        import mlpfuse
        mlpfuse.optimize
        print(time.thread_time() - start, *(set(sys.modules) - before))
        assert not torch.cuda.is_initialized()
        """
    ).split()
    heavy = (
        "triton",
        "tinycudann",
        "matplotlib",
        "rich",
        "typer",
        "sympy",
        "torch._dynamo",
        "torch._inductor",
    )
    assert not [name for name in loaded if name.startswith(heavy)]
    assert float(seconds) < 0.1
