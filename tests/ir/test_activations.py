"""What follows from a definition, for every one: an activation is tested by being defined."""

import functools
import inspect
from dataclasses import dataclass, replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx

from mlpfuse.backends import scalar
from mlpfuse.backends.cuda import forms as cuda_forms
from mlpfuse.backends.cuda.source import Build
from mlpfuse.backends.triton import forms as triton_forms
from mlpfuse.backends.triton.launch import _Constant
from mlpfuse.ir import expression as ex
from mlpfuse.ir.activations import ACTIVATIONS, SPELLINGS, Activation, activate, activation_vjp
from mlpfuse.match import ops
from mlpfuse.match.readings import Readings
from mlpfuse.schedule.program import Edge
from tests.chains import ON_GPU, PARAMS
from tests.kernels.emulator import Emulated

ORDERS = range(4)
#: An approximation may be off by what rounding to fp16 is.
BOUNDS = {"fp32": 2e-6, "tf32": 2e-6, "fp16": 2**-11}
VARIANTS = {
    kind: [Activation(kind, params[0]), Activation(kind, params[-1], gain=-1.5, shift=0.5)]
    for kind, params in PARAMS.items()
}


def by_autograd(activation, z, dtype=torch.float64):
    """The value and derivatives of the reference."""
    z = z.to(dtype, copy=True).requires_grad_()
    found = [activate(z, activation)]
    for _ in ORDERS[1:]:
        found.append(torch.autograd.grad((found[-1] + 0 * z).sum(), z, create_graph=True)[0])
    return [one.detach() for one in found]


def lowered(activation, precision):
    """The tuned value and first derivative, then each order of the plain expression."""
    plain = (scalar.lower(ex.differentiate(activation.expression, order), precision) for order in ORDERS)
    return [
        scalar.value_of(activation, precision),
        scalar.derivative_of(activation, precision, "fp32"),
        *plain,
    ]


@triton.jit
def _apply(z, out, FORM: tl.constexpr, FAST: tl.constexpr):
    at = tl.arange(0, 64)
    tl.store(out + at, FORM(tl.load(z + at), FAST))


def in_triton(activation, z, fast):
    for forms in zip(lowered(activation, "fp16"), lowered(activation, "fp32"), strict=True):
        out = torch.empty_like(z)
        _apply[1,](z, out, triton_forms.Form.of(*forms).function, fast)
        yield out


@dataclass(frozen=True)
class _Probe(Build):
    @property
    def text(self):
        return f"""#include "basics.cuh"
            #include "waves.cuh"
            {self.forms}
            struct Arguments {{ const float* z; float* out; i64 form; }};
            KERNEL(probe)(const Arguments call) {{
                call.out[thread_index()] = FORMS[call.form](call.z[thread_index()]);
            }}"""


@functools.cache
def _cuda_probe():
    """One kernel that holds every form, and the index of each."""
    everything = (lowered(one, to) for variants in VARIANTS.values() for one in variants for to in BOUNDS)
    places = {form: at for at, form in enumerate({form: None for forms in everything for form in forms})}
    text = "".join(cuda_forms.function(f"float f{at}(float z)", form) for form, at in places.items())
    text += f"float (*FORMS[])(float) = {{{', '.join(f'f{at}' for at in places.values())}}};"
    plan = "#define BFLOAT 0\nconstexpr int THREADS = 64;\nstruct Edge {} EDGES[1];"
    return Emulated(_Probe("probe", plan, 64, 16, text)), places


def in_cuda(activation, z, precision):
    kernel, places = _cuda_probe()
    for form in lowered(activation, precision):
        out = torch.empty_like(z)
        kernel.launch(1, z.data_ptr(), out.data_ptr(), places[form])
        yield out


@pytest.mark.skipif(ON_GPU, reason="hundreds of kernels to compile; the backends' tests cover a GPU")
@pytest.mark.parametrize("kind", ACTIVATIONS)
@settings(max_examples=4)
@given(variant=st.integers(0, 1), centre=st.floats(-8, 8), seed=st.integers(0, 2**16))
def test_every_form_and_derivative_agrees_with_pytorch(kind, variant, centre, seed):
    activation = VARIANTS[kind][variant]
    noise = torch.randn(64, generator=torch.Generator().manual_seed(seed))
    z = torch.cat([noise[:32], centre + noise[32:]]) / max(1, activation.param)
    exact = by_autograd(activation, z)
    for order, expected in zip(ORDERS, exact, strict=True):
        found = ex.evaluate(ex.differentiate(activation.expression, order), z.double())
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7 * max(1, activation.param) ** order)
    torch.testing.assert_close(activation_vjp(noise.double(), z.double(), activation), noise * exact[1])
    kernels = [(in_triton(activation, z, to == "fp16"), to) for to in ("fp32", "fp16")]
    for forms, precision in kernels + [(in_cuda(activation, z, to), to) for to in BOUNDS]:
        for found, expected in zip(forms, exact[:2] + exact, strict=True):
            assert (found - expected).norm() <= BOUNDS[precision] * expected.norm()


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("reach", [2, 6])
def test_strict_derivatives_meet_the_contract_in_the_tails(kind, reach):
    activation, z = VARIANTS[kind][0], torch.linspace(-reach, reach, 64)
    plain, exact = (by_autograd(activation, z, dtype) for dtype in (torch.float32, torch.float64))
    for found, theirs, expected in zip([*in_cuda(activation, z, "fp32")][2:], plain, exact, strict=True):
        assert (found - expected).norm() <= 2 * (theirs - expected).norm() + 1e-6 * expected.norm()


@pytest.mark.parametrize("kind", ["sin", "cos"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_wave_of_a_huge_angle(kind, sign):
    wave, z = Activation.of(kind), sign * torch.logspace(20, 28, 64, base=2)
    assert (next(in_cuda(wave, z, "fp32")) - activate(z.double(), wave)).abs().max() < 4e-6


@pytest.mark.parametrize("kind", ["sin", "cos"])
@settings(max_examples=8)
@given(centre=st.floats(-4, 4) | st.floats(-1e3, 1e3))
def test_a_strict_wave_has_no_bias(kind, centre):
    wave, z = Activation.of(kind), centre + torch.rand(256, 64) / 8
    found = torch.stack([next(in_cuda(wave, row, "fp32")) for row in z])
    assert (found - activate(z.double(), wave)).mean().abs() < 3e-9


@pytest.mark.parametrize("activation", [one for variants in VARIANTS.values() for one in variants], ids=str)
def test_the_facts_of_a_definition_are_pytorchs(activation):
    definition, unscaled = activation.definition, replace(activation, gain=1.0, shift=0.0)
    z = torch.tensor([-1e-9, 0, 1e-9, -1], dtype=torch.float64, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        y = activate(z, unscaled)
    assert activation.saves_input == any(one is z for one in saved)
    assert definition.saves_output == any(one is y for one in saved)
    (derivative,) = torch.autograd.grad(y.sum(), z, retain_graph=True)
    torch.testing.assert_close(activation_vjp(torch.ones_like(z), z.detach(), unscaled), derivative)
    assert activation.has_kink == (abs(derivative[0] - derivative[2]) > 1e-4)
    assert definition.gates == torch.autograd.grad(y, z, torch.full_like(y, torch.inf))[0][3].isfinite()
    if definition.from_output:
        torch.testing.assert_close(ex.evaluate(definition.from_output(ex.Z), y.detach()), derivative)
    if rescaled := definition.rescaled(activation, 3.0):
        torch.testing.assert_close(activate(z, rescaled), activate(3 * z, activation))
    if definition.module:
        assert torch.equal(definition.module()(z), activate(z, Activation.of(activation.kind)))


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_read_as_what_it_computes(name):
    parameters = inspect.signature(SPELLINGS[name]).parameters
    numbers = {key: one.default / 2 for key, one in parameters.items() if type(one.default) is float}
    calls = [((), {}), (tuple(numbers.values()), {}), ((), numbers)]
    z, tried = torch.linspace(-30, 30, 61), 0
    for home, suffix, (args, kwargs) in product((torch, F, torch.Tensor), ("", "_"), calls):
        if function := getattr(home, name + suffix, None):
            graph = fx.Graph()
            start = graph.placeholder("z")
            op, target = (
                ("call_method", name + suffix) if home is torch.Tensor else ("call_function", function)
            )
            node = graph.create_node(op, target, (start, *args), kwargs)
            reading = Readings(graph).of(start)[-1]
            if not reading.after and (args or kwargs):
                assert SPELLINGS[name](**numbers) is None
                continue
            assert ops.is_in_place(node) == bool(suffix)
            torch.testing.assert_close(activate(z, reading.activation), function(z.clone(), *args, **kwargs))
            tried += 1
    assert tried
    if "inplace" in parameters:
        assert list(parameters) == list(inspect.signature(getattr(F, name)).parameters)[1:]


def test_a_primitive_without_a_rule_raises():
    with pytest.raises(NotImplementedError, match="'max' has no derivative rule"):
        ex.differentiate(ex.apply("max", ex.Z, 0))
    with pytest.raises(TypeError, match="where"):
        max(ex.Z, 0)


@pytest.mark.parametrize("name", sorted(set(ex.PRIMITIVES) - {"add", "sub", "mul", "lt", "le"}))
def test_the_rule_of_each_function_is_autograds(name):
    z = torch.linspace(0.1, 3, 8, dtype=torch.float64, requires_grad=True)
    expression = ex.apply(name, ex.Z)
    (expected,) = torch.autograd.grad(ex.evaluate(expression, z).sum(), z)
    torch.testing.assert_close(ex.evaluate(ex.differentiate(expression), z.detach()), expected)


def test_a_changed_definition_changes_tritons_cache_key(monkeypatch):
    def key():
        triton_forms._forms.cache_clear()
        return repr(_Constant(triton_forms.with_forms((Edge(16, 16, "fp16", Activation("silu")),))))

    before = key()
    with monkeypatch.context() as patch:
        patch.setitem(ACTIVATIONS, "silu", replace(ACTIVATIONS["silu"], tuned=None))
        assert key() != before
    assert key() == before
