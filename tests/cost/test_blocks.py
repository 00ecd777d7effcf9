"""Blocks in tables: their text, their timing, and the choice between a block and the chains inside it."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpfuse import backends
from mlpfuse.autotune import benchmarker
from mlpfuse.autotune.block_shapes import Sketch, gated, message, normalised, radiance
from mlpfuse.autotune.local import worth_timing
from mlpfuse.autotune.planner import planner_for
from mlpfuse.autotune.shapes import with_fp32_input
from mlpfuse.backends.device import gpu_of
from mlpfuse.cost import schema, store
from mlpfuse.cost.block_notation import block_text, parse_block
from mlpfuse.cost.estimate import Estimator
from mlpfuse.cost.features import of_block
from mlpfuse.cost.search_space import SearchSpace
from mlpfuse.cost.table import ROWS, Candidate, Series
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import INDEX, MODES, Workload
from mlpfuse.options import Options
from tests.blocks import blocks, convolution, edge_update, field, with_tensor_encodings
from tests.cost import toy

TRITON = {"triton": backends.get("triton")}
MESSAGE = Workload.of(message(32, 64))
GRID = Workload.of(
    field({"otype": "HashGrid", "per_level_scale": 1.38}, constant=True), "fp32", training=True
)


def flat(us):
    return Series(ROWS, (us,) * len(ROWS), 1.0, own=True)


@settings(max_examples=25)
@given(blocks(), st.sampled_from(list(MODES)), st.booleans(), st.booleans())
def test_a_block_reads_back_as_it_was_written(block, mode, training, mixed):
    workload = Workload.of(block, mode, training=training)
    workload = replace(workload, input_dtypes=("fp32", "bf16")) if mixed else workload
    table = toy.small_table()
    table.series[Candidate(workload, "triton", "block")] = flat(5.0)
    assert schema.read_table(schema.document(schema.dumps(table).encode(), "file")).series == table.series


def encoded(octaves, spelling=()):
    sketch = Sketch(3)
    waves = (("x", 1.0), *((name, 0.1 * 2**k) for k in range(octaves) for name in ("sin", "cos")))
    at = sketch.op("encode", 0)
    sketch.ops[at] = replace(sketch.ops[at], waves=waves, spelling=spelling)
    sketch.layers(at, (32, 4), "relu")
    return sketch.block()


def test_an_encoding_reads_back_and_is_part_of_a_blocks_identity():
    blocks = [encoded(2), encoded(3), encoded(2, ("shared",)), with_tensor_encodings()]
    assert [parse_block(block_text(one)) for one in blocks] == blocks
    assert len({*map(repr, blocks)}) == 4


@pytest.mark.parametrize(
    "workload",
    [
        Workload.of(convolution(8, "tanh"), "tf32", training=True),
        with_fp32_input(Workload.of(edge_update(8, 4), "bf16-autocast")),
        Workload.of(replace(MESSAGE.graph, members=7)),
        GRID,
        Workload.of(field({"otype": "NRC"}, 9), "fp32"),
        Workload.of(replace(normalised([8, 16, 4], "relu", "batch_norm", channels_first=True), ragged=True)),
    ],
)
def test_blocks_that_no_profile_holds_are_stored_and_never_guessed(workload):
    table, candidate = store.resolve("h100"), Candidate(workload, "cuda", "graph")
    assert Estimator(table, {"cuda": backends.get("cuda")}).estimates([candidate]) == [None]
    assert (INDEX in workload.input_dtypes) == bool(workload.graph.where("gather"))
    assert "profile --model" in planner_for("h100", Options()).decide(workload, 2**16).reason
    table = replace(table, series={candidate: flat(5.0)}, failures={})
    assert schema.read_table(schema.document(schema.dumps(table).encode(), "file")).series == table.series


@pytest.mark.parametrize(
    "op",
    [
        "encode 0",
        "encode 0 waves=tan:2",
        "encode 0 waves=sin:inf",
        "encode 0 waves=x:2",
        "activate 0 waves=x",
    ],
)
def test_a_broken_encoding_is_not_read(op):
    with pytest.raises(ValueError, match=r"waves"):
        parse_block(f"input width=3; {op}; linear 1 width=8 params=weight")


@pytest.mark.parametrize(
    "fields", ["", "grid=2:1", "grid=2:1,3.0:16", "grid=3:1,3.0:16:0:1:4", "grid=2:1,3.0:8:0:1:4"]
)
def test_a_broken_grid_is_not_read(fields):
    text = "input width=2; input width=2 number=16 holds=entries; grid 0 1 {}; linear 2 width=8 params=weight"
    assert parse_block(text.format("grid=2:1,3.0:16:0:1:4"))
    with pytest.raises(ValueError, match=r"grid|levels"):
        parse_block(text.format(fields))


def test_pytorchs_host_time_counts_the_kernels_of_an_encoding():
    def steps(block, fused=False):
        return of_block(Workload.of(block), fused=fused).host[2]

    assert steps(encoded(6)) - steps(encoded(1)) == 5 * 4
    assert steps(encoded(6)) - steps(encoded(6, ("shared",))) == 6
    assert steps(encoded(6), fused=True) == steps(encoded(1), fused=True)


def test_the_chains_inside_end_at_joins_and_heads():
    trunk, after, colour = radiance(8, 32, before=2, after=2).chains
    assert [chain.widths for chain in (trunk, after, colour)] == [(8, 32, 32), (40, 32, 32), (59, 16, 3)]
    assert MESSAGE.graph.chains == (Chain.of([96, 64, 64, 32]),) and gated(8, 32).chains == ()


@pytest.mark.parametrize(
    ("block_us", "words"), [(300, "(measured)"), (800, "chains inside"), (1100, "slower fused")]
)
def test_a_block_must_beat_both_pytorch_and_its_chains(block_us, words):
    table, inner = toy.table_of([]), MESSAGE.on(MESSAGE.graph.chains[0])
    table.series = {
        Candidate(MESSAGE, "torch"): flat(1000.0),
        Candidate(MESSAGE, "triton", "block"): flat(block_us),
        Candidate(inner, "torch"): flat(600.0),
        Candidate(inner, "triton", "resident"): flat(100.0),
    }
    decision = toy.planner(table, usable=TRITON).decide(MESSAGE, 4096)
    assert words in decision.reason and bool(decision.spans) == (block_us == 300)


@pytest.mark.parametrize(("block_us", "taken"), [(450, True), (550, False)])
def test_a_grid_must_beat_its_chain_on_the_device_even_where_the_host_sets_the_pace(block_us, taken):
    table, inner, usable = toy.table_of([]), GRID.on(*GRID.graph.chains), {"cuda": backends.get("cuda")}
    table.gpu = store.resolve("h100").gpu
    assert Candidate(inner, "torch") in toy.planner(table, usable=usable).to_time(GRID, 4096)
    table.series = {
        Candidate(GRID, "torch"): replace(flat(1000.0), host_us=3000.0),
        Candidate(GRID, "cuda", "graph"): flat(block_us),
        Candidate(inner, "torch"): flat(600.0),
        Candidate(inner, "cuda", "graph"): flat(100.0),
    }
    assert bool(toy.planner(table, usable=usable).decide(GRID, 4096).spans) == taken


@pytest.mark.parametrize("training", [False, True])
def test_a_block_is_checked_and_timed_beside_pytorch(device, training, monkeypatch):
    monkeypatch.setattr(benchmarker, "ROWS", (8, 16, 32))
    workload = Workload.of(gated(16, 16), "fp16-autocast", training=training)
    bench = benchmarker.Benchmarker(device, gpu_of(device), ("triton",), 2**26)
    state = torch.get_rng_state()
    eager, fused, *_ = worth_timing(SearchSpace(workload, bench.gpu, TRITON))
    assert bench.series(eager, None).error is None
    series = bench.series(fused, bench.prepare(fused))
    assert series.rows[0] == 8 and 0 < series.error < 1e-3 and (series.gradient_error is not None) == training
    assert torch.equal(state, torch.get_rng_state())
