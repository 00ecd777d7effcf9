import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from mlpfuse import tcnn
from mlpfuse.options import Options
from mlpfuse.runtime import ops
from tests.capture.helpers import fused_calls, mlp
from tests.chains import error
from tests.hazards.twins import fuse
from tests.tcnn.test_encodings import GRID, composite, part

NETWORK = {"otype": "FullyFusedMLP", "activation": "Tanh", "n_neurons": 16, "n_hidden_layers": 2}

#: As tinycudann's documentation defines them.
FORMULAS = {
    "None": lambda z: z,
    "ReLU": lambda z: z.clamp(min=0),
    "LeakyReLU": lambda z: z.clamp(min=0) + 0.01 * z.clamp(max=0),
    "SiLU": lambda z: z * z.sigmoid(),
    "Exponential": torch.exp,
    "Sine": torch.sin,
    "Sigmoid": torch.sigmoid,
    "Squareplus": lambda z: (10 * z + (100 * z * z + 4).sqrt()) / 20,
    "Softplus": lambda z: (10 * z).exp().log1p() / 10,
    "Tanh": torch.tanh,
}
#: Each with the padding before it and after it, and its value.
PADDED = [
    ({"otype": "Identity"}, 0, 13, 1),
    (GRID, 0, 10, 0),
    ({"otype": "SphericalHarmonics", "degree": 3}, 7, 0, 1),
    ({"otype": "SphericalHarmonics"}, 0, 0, 1),
    (composite(part(2, GRID), {"otype": "Frequency", "n_frequencies": 7}), 0, 12, 1),
]


def field(dtype=None):
    model = tcnn.NetworkWithInputEncoding(3, 2, GRID | {"interpolation": "Smoothstep"}, NETWORK, dtype=dtype)
    with torch.no_grad():
        model.params.uniform_(-0.4, 0.4, generator=torch.Generator(model.params.device).manual_seed(0))
    return model


def forced(model):
    model.layers.dispatcher.options = Options(backends=("triton",), force=True)
    model.layers.block = None
    return model


def calls(model):
    return model.layers.dispatcher.calls["triton"]


def step(model, x, call=None, scale=1.0):
    y = (model if call is None else call)(x := x.clone().requires_grad_())
    return [y, *torch.autograd.grad(scale * y.float().square().sum(), [x, model.params])]


@settings(max_examples=40)
@given(
    padded=st.sampled_from(PADDED),
    hidden=st.sampled_from([*FORMULAS]),
    last=st.sampled_from([*FORMULAS]),
    depth=st.integers(0, 2),
    n_out=st.sampled_from([1, 16, 17]),
)
def test_the_parameters_are_padded_matrices_and_then_tables(device, padded, hidden, last, depth, n_out):
    config, before, after, value = padded
    network = {"n_neurons": 24, "n_hidden_layers": depth, "activation": hidden, "output_activation": last}
    model = tcnn.NetworkWithInputEncoding(3, n_out, config, network, dtype=torch.float64).double()
    encoding = tcnn.Encoding(3, config, dtype=torch.float64)
    with torch.no_grad():
        model.params.uniform_(-0.2, 0.2)

    def by_hand(x):
        rest, table = model.params.tensor_split([len(model.params) - len(encoding.params)])
        h = F.pad(torch.func.functional_call(encoding, {"params": table}, x), (before, after), value=value)
        for width, name in [*[(24, hidden)] * depth, (16 * math.ceil(n_out / 16), last)]:
            matrix, rest = rest.tensor_split([width * h.shape[1]])
            h = FORMULAS[name](h @ matrix.view(width, -1).T)
        assert not len(rest)
        return h[:, :n_out]

    x = torch.rand(5, 3, dtype=torch.float64, device=device)
    torch.testing.assert_close(step(model, x), step(model, x, by_hand), rtol=1e-6, atol=1e-8)
    assert list(model.state_dict()) == ["params"]


@pytest.mark.parametrize(("dtype", "bound"), [(None, 2e-3), (torch.float32, 2e-6)])
def test_the_kernels_run_it(device, dtype, bound):
    model, x = forced(field(dtype)), torch.rand(20, 3, device=device)
    found = step(model, x)
    assert found[0].dtype == (dtype or torch.float16) and calls(model) == 1 and "last on triton" in str(model)
    assert all(error(*pair) < bound for pair in zip(found, step(field(torch.float64), x), strict=True))


@pytest.mark.parametrize("name", [name for name in FORMULAS if name != "Squareplus"])
def test_the_kernels_have_each_activation_and_the_bias_of_the_padding(device, name):
    config = NETWORK | {"n_hidden_layers": 1, "activation": name, "output_activation": name}
    model, exact = (tcnn.Network(5, 3, config, dtype=dtype) for dtype in (torch.float32, torch.float64))
    x = torch.rand(20, 5, device=device)
    assert all(error(*pair) < 1e-5 for pair in zip(step(forced(model), x), step(exact, x), strict=True))
    assert calls(model) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_the_loss_scale_keeps_small_gradients(device, compiled):
    torch.compiler.reset()
    model, x = field(), torch.rand(50, 3, device=device)
    grad = torch.full((50, 2), 2.0**-23, device=device)

    def gradient(net):
        call = torch.compile(net, backend="aot_eager") if compiled and net is model else net
        return torch.autograd.grad(y := call(x), net.params, grad.to(y.dtype))[0]

    exact = gradient(field(torch.float64))
    assert model.loss_scale == 128 and error(gradient(model), exact) < 5e-3
    model.loss_scale = 1.0
    assert error(gradient(model), exact) > 5e-2


@pytest.mark.parametrize("fused", [False, True])
def test_an_eikonal_loss_is_not_scaled_twice(device, fused):
    x = torch.rand(20, 3, device=device, requires_grad=True)

    def gradients(net):
        y = net(x).float()
        (first,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        loss = (slope.norm(dim=1) - 1).square().mean() + y.square().mean()
        return first, slope, *torch.autograd.grad(loss, [x, net.params])

    model = forced(field()) if fused else field()
    pairs = zip(gradients(model), gradients(field(torch.float64)), strict=True)
    assert all(error(*pair) < 5e-3 for pair in pairs) and calls(model) >= fused


def test_it_starts_as_tinycudann_does_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    grid, sines = GRID | {"n_levels": 12}, NETWORK | {"activation": "Sine"}
    xavier, siren = (tcnn.NetworkWithInputEncoding(3, 2, grid, one).params for one in (NETWORK, sines))
    for params, bounds in ((xavier, [6 / 48, 6 / 32, 6 / 32]), (siren, [(30 / 32) ** 2, 6 / 16, 6 / 16])):
        for values, square in zip(params.tensor_split([512, 768, 1024]), [*bounds, 1e-8], strict=True):
            assert 0.95 < values.abs().max() / square**0.5 <= 1
            assert values.square().mean().item() == pytest.approx(square / 3, rel=0.2)
    same, other = (tcnn.NetworkWithInputEncoding(3, 2, grid, NETWORK, seed).params for seed in (1337, 1))
    assert torch.equal(xavier, same) and not torch.equal(xavier, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_has_its_own_parameters(device, twin):
    model, x = forced(field()), torch.rand(4, 3, device=device)
    y, other = model(x), twin(model)
    assert torch.equal(other(x), y) and calls(other) == 1
    other.params.data.zero_()
    assert torch.equal(model(x), y) and not other(x).any()


def test_an_empty_batch_and_a_wrong_width(device):
    model = tcnn.Network(5, 3, NETWORK)
    (y := model(torch.empty(0, 5, device=device))).sum().backward()
    assert y.shape == (0, 3) and not model.params.grad.any()
    with pytest.raises(ValueError, match=r"5 columns, and its shape is \[2, 4\]"):
        model(torch.rand(2, 4))
    with pytest.raises(ValueError, match=r"network_config\['activation'\] must be one of None, ReLU"):
        tcnn.Network(5, 3, {"activation": "GELU"})


def test_the_output_may_be_changed_in_place(device):
    model, x = field(), torch.rand(4, 3, device=device)
    torch.testing.assert_close(
        step(model, x, lambda x: model(x).mul_(2)), step(model, x, lambda x: 2 * model(x))
    )


def test_it_compiles_to_one_graph(device):
    torch.compiler.reset()
    ops.calls.clear()
    model, x = forced(field()), torch.rand(6, 3, device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert all(error(*pair) < 2e-3 for pair in zip(step(model, x, compiled), step(model, x), strict=True))
    assert ops.calls["triton backward"] == 1


@pytest.mark.parametrize("config", [config for config, *_ in PADDED[:3]])
def test_each_kind_of_padding_compiles_unfused(device, config):
    torch.compiler.reset()
    model, x = tcnn.NetworkWithInputEncoding(3, 2, config, NETWORK), torch.rand(6, 3, device=device)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert all(error(*pair) < 2e-3 for pair in zip(step(model, x, compiled), step(model, x), strict=True))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("make", [lambda: tcnn.Network(3, 2, NETWORK), lambda: tcnn.Encoding(3, GRID)])
def test_compiled_a_second_derivative_raises_and_is_not_dropped(device, backend, make):
    torch.compiler.reset()
    x = torch.rand(6, 3, device=device, requires_grad=True)
    y = torch.compile(make(), fullgraph=True, backend=backend)(x)
    with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (slope.square().sum() + y.sum()).backward()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_it_exports_with_its_gradients(device, dtype, strict):
    model, x = forced(field(dtype)), torch.rand(6, 3, device=device)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}], strict=strict)
    assert "ops.mlpfuse" not in program.graph_module.code
    pairs = zip(step(program.module(), x[:4]), step(model, x[:4]), strict=True)
    assert all(error(*pair) < (1e-5 if dtype else 3e-3) for pair in pairs)


def test_on_the_meta_device():
    model = field().to("meta")
    y = model(torch.empty(5, 3, device="meta"))
    assert (y.shape, y.dtype, y.is_meta) == ((5, 2), torch.float16, True)


def test_it_shares_no_cast_with_an_outer_autocast(device):
    model, x = tcnn.Network(3, 2, NETWORK, np.int64(3), torch.bfloat16), torch.rand(4, 3, device=device)
    expected, leaf = model(x), (2 * x).requires_grad_()
    with torch.autocast(device.type, torch.float16):
        F.linear(leaf, x), model(leaf)
        leaf.data.copy_(x)
        assert torch.equal(model(leaf), expected)


def test_in_an_optimized_parent_both_are_fused(device):
    inner = forced(field(torch.float32))
    parent, x = torch.nn.Sequential(inner, *mlp(2, 16, 4)).to(device), torch.rand(6, 3, device=device)
    expected = step(inner, x, parent)
    fuse(parent)
    for _ in range(2):
        torch.testing.assert_close(step(inner, x, parent), expected)
    assert fused_calls(parent) == {("1", "3"): 2} and calls(inner) == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint(device, deterministic, reentrant):
    """Without deterministic mode a GPU sums a grid's gradient with atomics, in any order."""
    model, x = forced(field()), torch.rand(6, 3, device=device, requires_grad=True)
    expected = step(model, x)[1:]
    checkpoint(model, x, use_reentrant=reentrant).float().square().sum().backward()
    torch.testing.assert_close([x.grad, model.params.grad], expected, rtol=0, atol=0)
    assert calls(model) == 3


def test_function_transforms(device):
    model, x = field(), torch.rand(4, 3, device=device)
    expected = torch.autograd.functional.jacobian(lambda x: model(x).sum(0), x).transpose(0, 1)
    assert error(torch.func.vmap(torch.func.jacrev(model))(x), expected) < 5e-3


@pytest.mark.gpu
def test_a_step_in_a_cuda_graph(device):
    model, x, graph = forced(field()), torch.rand(300, 3, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step(model, x)
    with torch.cuda.graph(graph, stream=stream):
        found = step(model, x)
    x.uniform_()
    graph.replay()
    assert all(error(*pair) < 1e-5 for pair in zip(found, step(model, x), strict=True)) and calls(model) == 3


def test_it_fits_an_image(device, monkeypatch):
    if device.type == "cpu":  # The interpreter would take long.
        monkeypatch.setattr("mlpfuse.tcnn.lookup.autograd.serves", lambda device: False)
    grid = {"otype": "HashGrid", "n_levels": 4, "base_resolution": 4, "log2_hashmap_size": 10}
    model = tcnn.NetworkWithInputEncoding(2, 1, grid, NETWORK | {"activation": "ReLU"})
    points = torch.rand(256, 2, device=device)
    target, optimizer = (9 * points).sin().prod(1, keepdim=True), torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(100):
        optimizer.zero_grad()
        (loss := (model(points) - target).square().mean()).backward()
        optimizer.step()
    assert loss < 1e-3
