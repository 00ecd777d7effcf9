"""Blocks in tables: their text, their timing, and the choice between a block and the chains inside it."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpfuse import backends
from mlpfuse.autotune import benchmarker
from mlpfuse.autotune.block_shapes import gated, message, radiance
from mlpfuse.autotune.local import worth_timing
from mlpfuse.backends.device import gpu_of
from mlpfuse.cost import schema
from mlpfuse.cost.search_space import SearchSpace
from mlpfuse.cost.table import ROWS, Candidate, Series
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import MODES, Workload
from tests.blocks import blocks
from tests.cost import toy

TRITON = {"triton": backends.get("triton")}
MESSAGE = Workload.of(message(32, 64))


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
