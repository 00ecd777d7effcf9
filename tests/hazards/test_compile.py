"""torch.compile, export, ONNX and TorchScript."""

import copy
import io

import pytest
import torch

from tests.hazards.twins import N_IN, Net, Twins, assert_same, fuse, infer, launches, step

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(model, device, **options):
    # Inductor spends most of a minute building C++ for the CPU, and adds nothing to what is tested.
    return torch.compile(
        model, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager", **options
    )


@pytest.mark.parametrize("already_called", [True, False])
def test_fullgraph_with_dynamic_shapes_stays_fused(either, already_called):
    if not already_called:
        either.model = fuse(copy.deepcopy(either.plain))
    fast = compiled(either.model, either.device, dynamic=True)

    def run(model, x):
        return step(model, x, fast if model is either.model else model)

    either.agree(run)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (5, 70):
            either.agree(run, torch.randn(rows, N_IN, device=either.device))
    either.agree(lambda model, x: infer(fast if model is either.model else model, x))
    either.agree()


def test_changes_after_compiling(twins):
    fast = compiled(twins.model, twins.device)

    def run(model, x):
        return infer(fast if model is twins.model else model, x)

    twins.agree(run)
    twins.change(lambda model: model.middle.weight.data.mul_(2))
    twins.agree(run)
    twins.change(lambda model: setattr(model, "act", torch.nn.Softmax(-1)))
    twins.agree(run, fused=None)


def test_compiled_under_autocast(twins):
    fast = compiled(twins.model, twins.device)

    def run(model, x):
        return step(
            model, x, torch.autocast(x.device.type, torch.half)(fast if model is twins.model else model)
        )

    twins.agree(run, tolerance=4e-3)


@pytest.mark.gpu
def test_reduce_overhead_stays_fused(twins):
    fast = compiled(twins.model, twins.device, mode="reduce-overhead")
    counts = []
    for index in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x = twins.x + index
        with launches() as seen:
            assert_same(step(twins.model, x, fast), step(twins.plain, x))
        counts.append(len(seen))
    assert counts[0] > 0 and counts[-1] == 0, (
        "fused kernels are recorded, then replayed with no launch of ours"
    )


@pytest.mark.parametrize("strict", [False, True])
def test_export(either, strict):
    def run(model, x):
        shapes = ({0: torch.export.Dim("rows", max=1 << 20)},)
        program = torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict)
        torch.export.save(program, file := io.BytesIO())
        return infer(torch.export.load(io.BytesIO(file.getvalue())).module(), x[:7]), sorted(
            program.state_dict
        )

    either.agree(run, fused=None)
    either.agree()


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(device, tmp_path, dynamo):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    twins, path = Twins(device, Net), str(tmp_path / "model.onnx")
    torch.onnx.export(twins.model.eval(), (twins.x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (out,) = session.run(None, {"x": (twins.x + 1).cpu().numpy()})
    assert_same(torch.from_numpy(out), infer(twins.plain, twins.x + 1).cpu())


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.parametrize(
    "convert",
    [lambda model, x: torch.jit.trace(model, x), lambda model, _: torch.jit.script(model)],
    ids=["trace", "script"],
)
def test_torchscript(either, convert):
    def run(model, x):
        torch.jit.save(convert(model, x), file := io.BytesIO())
        return step(torch.jit.load(io.BytesIO(file.getvalue())), x[:7] + 1)

    either.agree(run, fused=None)
    either.agree()


def test_symbolic_trace(either):
    either.agree(lambda model, x: step(model, x, torch.fx.symbolic_trace(model)), fused=None)
    either.agree()
