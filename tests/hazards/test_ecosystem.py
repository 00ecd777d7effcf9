"""Copying, saving, checkpointing, higher derivatives, function transforms and threads."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.hazards.twins import (
    N_IN,
    Twins,
    assert_same,
    cotangent,
    gradients,
    infer,
    python,
    saved_and_loaded,
    step,
    through,
)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_weights_of_its_own(either, clone):
    source, before = either.model, infer(either.plain, either.x)
    either.replace(clone)
    either.change(lambda model: [param.data.mul_(2) for param in model.parameters()])
    either.agree_always(fused=True if clone is copy.deepcopy else None)
    assert_same(infer(source, either.x), before)


def test_a_shallow_copy_shares_its_weights(either):
    sources = either.plain, either.model
    either.replace(copy.copy)
    for source in sources:
        next(source.parameters()).data.mul_(2)
    either.agree(fused=None)


def test_an_exponential_moving_average(either):
    def run(model, x):
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        for _ in range(2):
            average.update_parameters(model)
            next(model.parameters()).data.add_(0.1)
        return infer(average, x)

    either.agree(run)


def test_safetensors(either, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    next(either.model.parameters()).data.mul_(2)
    safetensors.save_model(either.model, tmp_path / "model.safetensors")
    safetensors.load_model(either.plain, tmp_path / "model.safetensors")
    either.agree()


def test_checkpoints_load_where_mlpfuse_is_not_installed(device, tmp_path):
    twins = Twins(device)
    torch.save(twins.model.state_dict(), tmp_path / "state.pt")
    torch.save((twins.model, twins.x), tmp_path / "whole.pt")
    python(
        """
        import os, sys, torch
        sys.modules["mlpfuse"] = None
        os.chdir(sys.argv[1])
        model, x = torch.load("whole.pt", weights_only=False)
        model.load_state_dict(torch.load("state.pt", weights_only=True))
        torch.save(model(x), "out.pt")
        """,
        tmp_path,
    )
    assert_same(torch.load(tmp_path / "out.pt"), twins.plain(twins.x))


def step_and_save(model, x, path):
    torch.save(step(model, x), path)


def test_a_spawned_process(tmp_path):
    twins = Twins(torch.device("cpu"), fused=None)
    arguments = (twins.model, twins.x, tmp_path / "out.pt")
    child = torch.multiprocessing.get_context("spawn").Process(target=step_and_save, args=arguments)
    child.start()
    child.join()
    assert_same(torch.load(tmp_path / "out.pt"), step(twins.plain, twins.x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("already_called", [False, True])
def test_activation_checkpointing_stays_fused(either, reentrant, already_called):
    if not already_called:
        either.replace(copy.deepcopy)
    either.agree(through(lambda model, x: checkpoint(model, x, use_reentrant=reentrant)))


def test_checkpointing_a_sequential_in_segments(device):
    run = through(lambda model, x: checkpoint_sequential(model, 2, x, use_reentrant=False))
    Twins(device).agree(run, fused=None)


def test_saved_tensors_kept_on_the_cpu(twins):
    def call(model, x):
        with torch.autograd.graph.save_on_cpu():
            return model(x)

    twins.agree(through(call))


def test_inference_mode_before_and_after_training(device):
    def run(model, x):
        with torch.inference_mode():
            return model(x.clone())

    twins = Twins(device, run=run)
    twins.agree()
    assert twins.agree(run).is_inference()


def test_retain_graph_and_accumulation(twins):
    def run(model, x):
        model.zero_grad()
        y = model(x.clone().requires_grad_())
        y.backward(cotangent(y), retain_graph=True)
        y.square().sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            y.sum().backward()
        return gradients(model)

    twins.agree(run)


def test_double_backward(either):
    def run(model, x):
        model.zero_grad()
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.square().sum(), x, create_graph=True)
        curvature.square().sum().backward()
        return slope, curvature, x.grad, gradients(model)

    either.agree(run, tolerance=1e-4)
    for _ in range(12):
        run(either.model, either.x)
    either.agree(run, fused=False)  # A chain that keeps needing it has gone back to its own layers.
    either.agree(infer)


def with_params(model, x):
    return lambda params: func.functional_call(model, params, x).square().sum()


def ensemble(model, x):
    stacked = {name: torch.stack([param, 2 * param]) for name, param in model.named_parameters()}
    return func.vmap(with_params(model, x))(stacked)


def dual(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))))


TRANSFORMS = {
    "vmap": lambda model, x: func.vmap(model)(x),
    "grad": lambda model, x: func.grad(with_params(model, x))(dict(model.named_parameters())),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.flip(0),)),
    "jacrev": lambda model, x: func.jacrev(model)(x[0]),
    "hessian": lambda model, x: func.hessian(model)(x[0]),
    "functionalize": lambda model, x: func.functionalize(model)(x),
    "ensemble": ensemble,
    "forward-ad": dual,
    "batched-backward": lambda model, x: torch.autograd.functional.jacobian(model, x[0], vectorize=True),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_function_transforms(twins, transform):
    twins.agree(TRANSFORMS[transform], fused=None)
    twins.agree()


def test_functional_call_uses_the_given_parameters(either):
    def run(model, x):
        params = {name: 2 * param for name, param in model.named_parameters()}
        return step(model, x, lambda x: func.functional_call(model, params, x))

    either.agree(run)


def test_data_parallel_replicas_use_their_own_weights(either):
    def run(model, x):
        if x.is_cuda:
            return step(model, x, nn.DataParallel(model, device_ids=[0, 0]))
        # What `replicate` does, which itself needs CUDA.
        replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
        for module, replica in replicas.items():
            for name, child in module._modules.items():
                setattr(replica, name, replicas[child])
            for name, param in module._parameters.items():
                setattr(replica, name, 2 * param)
        return step(model, x, replicas[model])

    either.agree(run, fused=None)


def test_deterministic_mode_gives_equal_bits(twins):
    x = torch.randn(100_003 if twins.device.type == "cuda" else 150, N_IN, device=twins.device)
    torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS, for the twin, wants a variable set.
    try:
        first = twins.agree(x=x, tolerance=1e-4)
        for _ in range(2):
            assert_same(step(twins.model, x), first, tolerance=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_threads_make_the_first_call_together(either):
    def run(model, x):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda shift: infer(model, x + shift), range(8)))

    either.replace(copy.deepcopy)
    either.agree(run)
