import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

import mlpfuse
from mlpfuse import dynamo
from mlpfuse.capture import compiled as compiled_calls
from mlpfuse.capture import private
from mlpfuse.runtime import compiling, ops
from tests.capture.helpers import Net, agree, fused_calls, mlp, reasons, twins
from tests.capture.test_stale import CHANGES, LINKS, X, flipped, own_twins
from tests.zoo import CASES


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    ops.calls.clear()


class Graphs(list):
    """A backend that notes how many chains each graph holds."""

    def __call__(self, module, inputs, *_):
        nodes = [n for part in module.modules() for n in part.graph.nodes]
        self.append(sum("mlpfuse.route" in str(node.target) for node in nodes))
        return aot_eager(module, inputs)


@pytest.fixture
def graphs(monkeypatch):
    """What the backend hands on, in place of Inductor."""
    seen = Graphs()
    monkeypatch.setattr(private, "inductor", seen)
    return seen


@pytest.mark.parametrize(
    ("options", "allowed"), [({"force": True}, False), ({"precision": "fp16"}, True)], ids=["default", "fp16"]
)
def test_the_backend_allows_tinycudann_as_optimize_does(options, allowed, graphs, monkeypatch):
    seen = []
    monkeypatch.setattr(dynamo, "fuse", lambda module, checked: seen.append("tcnn" in checked.backends))
    torch.compile(mlp(), backend="mlpfuse", options=options)(torch.randn(2, 8))
    assert seen == [allowed]


@pytest.mark.parametrize("name", ["grid_field", "input_major_block", "split_feed_forward"])
@pytest.mark.parametrize("way", ["optimize", "backend"])
def test_a_model_never_called_compiles_to_one_fused_graph(name, way, graphs, device):
    model = CASES[name].build().eval().to(device)
    plain = copy.deepcopy(model)
    if way == "optimize":
        how = {"backend": graphs}
        mlpfuse.optimize(model, force=True, backends=["triton"])
    else:
        how = {"backend": "mlpfuse", "options": {"force": True, "backends": ["triton"]}}
    compiled = torch.compile(model, fullgraph=True, dynamic=True, **how)
    for count, rows in enumerate((6, 10), 1):
        args = [arg.to(device) for arg in CASES[name].inputs(rows)]
        with torch.no_grad():
            torch.testing.assert_close(compiled(*args), plain(*args), rtol=1e-4, atol=1e-4)
        assert ops.calls["triton"] == count * graphs[-1] > 0
        if count == 1:
            compiles = len(graphs)
    assert len(graphs) == compiles
    if way == "optimize":
        assert {entry.backend for entry in mlpfuse.activity(model).chains} == {"triton"}


@torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)  # By default it overlooks any new hook.
def test_changes_after_compiling_are_seen(graphs, device):
    model, plain = twins(mlp(8, 8, 8, act=nn.LeakyReLU).to(device))
    x = torch.randn(3, 8, device=device)
    model(x)
    compiled = torch.compile(model, backend=graphs, fullgraph=True)
    changes = [
        lambda net: None,
        lambda net: net.eval(),
        lambda net: net.train(),
        lambda net: net.__setitem__(1, nn.Tanh()),
        lambda net: net[0].register_forward_hook(lambda module, args, result: 2 * result),
    ]
    for change in changes:
        change(model), change(plain)
        agree(compiled, plain, x)
    assert graphs == [1, 1, 1, 0]


def _counts_its_calls(m, x):
    m.count.add_(1)
    return m.c(m.net(torch.cat([x, x.sin()], -1)).cumsum(0))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_model_whose_dispatchers_all_decline_compiles_as_written(dynamic, graphs, device, monkeypatch):
    monkeypatch.setattr(compiled_calls, "_variants", variants := compiled_calls._Variants())
    model = Net(_counts_its_calls, net=mlp(16, 8, 8), count=nn.Buffer(torch.zeros(1)))
    model, plain = twins(model.to(device, torch.float64))
    compiled = torch.compile(model, backend=graphs, fullgraph=True, dynamic=dynamic)
    x = torch.randn(3, 8, device=device, dtype=torch.float64)
    with torch.no_grad():
        agree(compiled, plain, x)
        assert not vars(variants) and "float64" in reasons(model) and model.count == 1
        model.float(), plain.float()
        agree(compiled, plain, x.float())
    assert vars(variants) and graphs == [0, 1]


class _Sign(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def _breaks_the_graph(m, x):
    return m.c(m.sign(_residual(m, x)))


def test_a_graph_break_inside_a_rewritten_method_does_no_harm(graphs, device):
    model, plain = twins(Net(_breaks_the_graph, sign=_Sign()).to(device))
    compiled = torch.compile(model, backend=graphs)
    with torch.no_grad():
        for _ in range(2):
            agree(compiled, plain, torch.randn(3, 8, device=device))
    assert ops.calls["triton"] + sum(fused_calls(model).values()) == 2


def test_equal_blocks_compiled_one_by_one_share_a_graph(graphs, device):
    model, plain = twins(nn.Sequential(*(Net(_residual) for _ in range(3))).to(device))
    for block in model:
        block.compile(backend=graphs, fullgraph=True)
    with torch.no_grad():
        agree(model, plain, torch.randn(3, 8, device=device))
    assert (graphs, ops.calls["triton"]) == ([1], 3)


@pytest.mark.parametrize(
    "make", [lambda: mlp(8, 8, 8), lambda: Net(lambda m, x: m.net(x).atan(), net=mlp(8, 8, 8))]
)
def test_a_function_of_equal_blocks_compiles_once(make, graphs, device):
    model, plain = twins(nn.Sequential(*(make() for _ in range(3))).to(device))
    x = torch.randn(3, 8, device=device)
    with torch.no_grad():
        for block, twin in zip(model, plain, strict=True):
            torch.testing.assert_close(torch.compile(block, backend=graphs, fullgraph=True)(x), twin(x))
    assert (graphs, ops.calls["triton"]) == ([1], 3)


@pytest.mark.parametrize("part", ["", "net", "net.0"])
def test_a_forward_set_on_an_instance_after_compiling_runs(part, graphs, device):
    model, plain = twins(Net(lambda m, x: m.b(m.a(m.net(x)).relu()), net=mlp(8, 8, 8)).to(device))
    x, compiled = torch.randn(3, 8, device=device), torch.compile(model, backend=graphs, fullgraph=True)
    with torch.no_grad():
        compiled(x)
        for net in (model, plain):
            net.get_submodule(part).forward = lambda x: x.cos()
        agree(compiled, plain, x)
    assert graphs[0] == 1


@pytest.mark.parametrize("change", ["a number", "a layer's attribute", "a layer's mode"])
def test_a_child_may_change_its_parent(change, graphs, device):
    model, plain = (net.to(device) for net in own_twins())
    for net in (model, plain):
        LINKS["closure"](net, CHANGES[change])
    compiled = torch.compile(model, backend=graphs)
    with torch.no_grad():
        for _ in range(2):
            agree(compiled, plain, X.to(device))
    assert ops.calls["triton"] + sum(fused_calls(model).values()) == 2


@pytest.mark.parametrize("way", ["optimize", "backend"])
def test_a_patched_function_is_not_fused(way, graphs, device, monkeypatch):
    plain = mlp().to(device)
    monkeypatch.setattr(torch, "relu", flipped(torch.relu))
    if way == "optimize":
        compiled = torch.compile(mlpfuse.optimize(copy.deepcopy(plain), force=True), backend=graphs)
    else:
        compiled = torch.compile(plain, backend="mlpfuse", options={"force": True})
    agree(compiled, plain, X.to(device))
    assert graphs == [0]


def test_a_class_attribute_shadows_a_child(graphs, device, monkeypatch):
    model, plain = twins(Net(lambda m, x: m.b(m.act(m.a(x))), act=nn.ReLU()).to(device))
    model(X.to(device))
    monkeypatch.setattr(Net, "act", staticmethod(torch.tanh), raising=False)
    agree(torch.compile(model, backend=graphs, fullgraph=True), plain, X.to(device))
    assert graphs == [1]


def _keeps_notes(m, x):
    m.last = x.detach()
    return m.net(x) * m.__dict__["gain"]


def test_a_method_may_use_its_modules_dict(graphs, device):
    model, plain = twins(Net(_keeps_notes, net=mlp(), gain=2).to(device))
    with torch.no_grad():
        agree(torch.compile(model, backend=graphs, fullgraph=True), plain, X.to(device))
    assert graphs == [1] and torch.equal(model.last, plain.last)


def test_dynamos_error_names_the_users_line(graphs, device):
    def body(m, x):
        return m.b(m.a(x).relu()) + x[:, :7]

    compiled = torch.compile(twins(Net(body).to(device))[0], backend=graphs, fullgraph=True)
    with pytest.raises(RuntimeError, match=f"body' line {body.__code__.co_firstlineno + 1}"):
        compiled(X.to(device))


def test_a_method_compiles_by_itself(graphs, device):
    model, plain = twins(mlp().to(device))
    x = torch.randn(3, 8, device=device)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model.forward, backend=graphs, fullgraph=True)(x), plain(x))
    assert graphs == [1]


def _residual(m, x):
    return x + m.b(m.a(x).relu().to(x.dtype))


def _untraceable(m, x):
    m.calls += 1
    return torch.utils.checkpoint.checkpoint(lambda z: m.b(m.a(z).relu()), x, use_reentrant=False)


def test_the_backend_fuses_what_optimize_cannot_with_gradients(graphs, device):
    model = Net(_untraceable, calls=0).to(device)
    plain = copy.deepcopy(model)
    compiled = torch.compile(model, backend=dynamo.backend, options={"force": True})
    agree(compiled, plain, torch.randn(3, 8, device=device))
    assert (graphs, model.calls, ops.calls["triton backward"]) == ([1], 1, 1)


@pytest.mark.parametrize(("dtype", "disable"), [(torch.float64, "0"), (torch.float32, "1")])
def test_the_backend_leaves_alone_what_it_should(dtype, disable, graphs, device, monkeypatch):
    monkeypatch.setenv("MLPFUSE_DISABLE", disable)
    model, x = mlp().to(device, dtype), torch.randn(3, 8, device=device, dtype=dtype)
    torch.testing.assert_close(torch.compile(model, backend="mlpfuse", options={"force": True})(x), model(x))
    assert graphs == [0]


@pytest.mark.gpu
def test_the_backend_hands_the_graph_to_inductor(device):
    model, x = mlp().to(device), torch.randn(64, 8, device=device)
    compiled = torch.compile(model, backend="mlpfuse", options={"force": True, "backends": ["triton"]})
    agree(compiled, model, x)
    assert ops.calls["triton"] == ops.calls["triton backward"] == 1


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_has_no_trace_of_us(strict, device):
    model, plain = twins(Net(lambda m, x: m.net(x).atan(), net=mlp()).to(device))
    x = torch.randn(3, 8, device=device)
    program, expected = (torch.export.export(net, (x,), strict=strict) for net in (model, plain))
    paths = [
        [[path for path, _ in node.meta.get("nn_module_stack", {}).values()] for node in each.graph.nodes]
        for each in (program, expected)
    ]
    assert paths[0] == paths[1] and str(program.graph_signature) == str(expected.graph_signature)
    assert "mlpfuse" not in str([node.target for node in program.graph.nodes])
    torch.testing.assert_close(program.module()(x), plain(x))


def test_importing_the_module_registers_the_name_where_the_package_is_not_installed():
    script = (
        "import importlib.metadata as m; found = m.entry_points\n"
        "m.entry_points = lambda **k: found(group='none') if 'dynamo' in str(k) else found(**k)\n"
        "import torch; assert 'mlpfuse' not in torch.compiler.list_backends()\n"
        "import mlpfuse.dynamo; assert 'mlpfuse' in torch.compiler.list_backends()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("declined", [False, True])
def test_blocks_after_attention_need_our_guards_only_if_fused(declined, graphs, device, monkeypatch):
    monkeypatch.setattr(compiled_calls, "_names", variants := {})
    monkeypatch.setattr(compiled_calls, "_variants", compiled_calls._Variants())
    if declined:
        monkeypatch.setattr(compiling, "choose", lambda *_, **__: (None, ""))
    plain = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, device=device)
    model, x = mlpfuse.optimize(copy.deepcopy(plain), force=True), torch.randn(2, 5, 16, device=device)
    torch.testing.assert_close(torch.compile(model, backend=graphs)(x), plain(x))
    assert graphs == [len(variants)] == [0 if declined else 1]
