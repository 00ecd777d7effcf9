import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from mlpfuse import backends
from mlpfuse.autotune import planner
from mlpfuse.cost import gpus, store
from mlpfuse.cost.table import Candidate, TableError, resolve
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from mlpfuse.options import Options
from tests.cost import toy

EAGER = Candidate(toy.FIELD, "torch")
SIBLING = replace(toy.GPU, name="Toy T100 PCIe", sm_count=90)


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "shipped_folder", lambda: tmp_path / "shipped")
    return tmp_path / "shipped"


def marked(host_us):
    table = toy.small_table()
    table.series[EAGER] = replace(table.series[EAGER], host_us=host_us)
    return table


def found():
    return store.combine(toy.GPU, store.tables_for(toy.GPU))


def planner_on_toy_gpu(monkeypatch, **options):
    monkeypatch.setattr(planner, "gpu_of", lambda device: toy.GPU)
    monkeypatch.setattr(backends, "get", lambda name: toy.ToyBackend(name))
    return planner.planner_for(torch.device("cuda:0"), Options(backends=("triton",), **options))


@pytest.mark.parametrize(
    ("driver", "right", "wrong"),
    [
        (
            "NVIDIA A100-SXM4-80GB",
            ["a100", "A100", "A-100", "a100 80gb", "A100_SXM"],
            ["a10", "80GB", "a100 40gb"],
        ),
        (
            "NVIDIA H100 80GB HBM3",
            ["h100", " H100 ", "h100-sxm", "H100 SXM5"],
            ["h200", "h100 pcie", "h10", ""],
        ),
        ("NVIDIA GeForce RTX 4090", ["4090", "rtx4090", "RTX 4090"], ["rtx", "nvidia", "4090 ti", "409"]),
        ("NVIDIA L40S", ["l40s"], ["l4", "l40"]),
        ("NVIDIA GH200 480GB", ["gh200"], ["h200"]),
    ],
)
def test_names_of_gpus(driver, right, wrong):
    assert [name for name in [driver, *right, *wrong] if gpus.is_named(driver, name)] == [driver, *right]


def test_siblings_and_slices_are_other_gpus(shipped):
    toy.write(shipped / "t100.json", toy.small_table())
    others = [SIBLING, replace(toy.GPU, sm_count=14), replace(toy.GPU, memory=2**32)]
    assert [store.tables_for(gpu) for gpu in others] == [[], [], []]
    assert store.tables_for(replace(toy.GPU, memory=toy.GPU.memory - 2**27))
    assert len({gpus.file_name(gpu) for gpu in [toy.GPU, *others]}) == 4


def test_a_gpus_name_cannot_leave_the_cache():
    assert store.cache_file(replace(toy.GPU, name="../../etc/x")).parent == store.cache_folder()


def test_the_search_order(shipped, tmp_path, monkeypatch):
    other = toy.small_table(workload=Workload.of(Chain.of((8, 8, 8))))
    other.update(marked(1))
    toy.write(shipped / "t100.json", other)
    assert found().series[EAGER].host_us == 1
    store.remember(marked(2))
    assert found().series[EAGER].host_us == 2
    toy.write(tmp_path / "mine" / "a.json", toy.small_table(SIBLING))
    toy.write(tmp_path / "mine" / "b.json", marked(3))
    monkeypatch.setenv("MLPFUSE_PROFILES", str(tmp_path / "mine"))
    assert found().series[EAGER].host_us == resolve("t100 sxm").series[EAGER].host_us == 3
    assert set(found().series) == set(other.series)  # An earlier table hides only the entries that it has.
    named = planner_on_toy_gpu(monkeypatch, profile=str(toy.write(tmp_path / "c.json", marked(4))))
    assert named.estimator.table.series[EAGER].host_us == 4


def test_what_the_user_names_must_be_there(shipped, tmp_path, monkeypatch):
    toy.write(shipped / "t100.json", toy.small_table())
    with pytest.raises(TableError, match="'a100': there are tables for Toy T100 SXM"):
        resolve("a100")
    with pytest.raises(TableError, match=r"absent\.json: cannot be read"):
        resolve(str(tmp_path / "absent.json"))
    monkeypatch.setenv("MLPFUSE_PROFILES", str(tmp_path / "absent"))
    with pytest.raises(TableError, match="MLPFUSE_PROFILES"):
        found()


def test_another_gpus_file_is_an_error_but_its_name_borrows(shipped, monkeypatch):
    path = toy.write(shipped / "pcie.json", toy.small_table(SIBLING))
    with pytest.raises(TableError, match=r"pcie\.json: GPU: measured on Toy T100 PCIe"):
        planner_on_toy_gpu(monkeypatch, profile=str(path))
    assert planner_on_toy_gpu(monkeypatch, measure=False).decide(toy.FIELD, 4096).backend == "torch"
    decision = planner_on_toy_gpu(monkeypatch, profile="t100 pcie").decide(toy.FIELD, 4096)
    assert decision.backend == "triton" and "by the table of Toy T100 PCIe" in decision.reason


def test_timings_of_other_kernels_are_not_used(tmp_path):
    stale = toy.small_table()
    stale.revisions["triton"] += 1
    with pytest.raises(TableError, match=r"old\.json: revisions\.triton"):
        resolve(str(toy.write(tmp_path / "old.json", stale)))
    toy.write(store.cache_file(toy.GPU), stale)
    assert list(found().series) == [EAGER]
    store.remember(toy.table_of([Candidate(toy.FIELD, "triton", "new")]))
    assert {key.config for key in found().series} == {"", "new"}


@pytest.mark.parametrize(
    "damage", [lambda text: "", lambda text: text[:300], lambda text: text.replace("[8,", "[-8,")]
)
def test_a_damaged_cache_warns_once_is_set_aside_and_is_rebuilt(damage):
    path = toy.write(store.cache_file(toy.GPU), toy.small_table())
    path.write_text(broken := damage(path.read_text()))
    with pytest.warns(RuntimeWarning, match="set aside") as caught:
        assert not found().series and not found().series
        store.remember(toy.small_table())
    assert len(caught) == 1
    assert path.with_name(f"{path.name}.damaged").read_text() == broken
    assert found().series == toy.small_table().series


def test_a_newer_releases_cache_is_left_as_it_is():
    path = toy.write(store.cache_file(toy.GPU), toy.small_table())
    path.write_text(newer := path.read_text().replace('"schema": 1', '"schema": 2'))
    with pytest.warns(RuntimeWarning, match="upgrade") as caught:
        assert not found().series
        store.remember(toy.small_table())
    assert len(caught) == 1 and path.read_text() == newer


def test_a_cache_that_cannot_be_written_warns_once(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MLPFUSE_CACHE", str(tmp_path / "file" / "cache"))
    with warnings.catch_warnings(action="error"):
        assert not found().series
    with pytest.warns(RuntimeWarning, match="MLPFUSE_CACHE") as caught:
        store.remember(toy.small_table())
        store.remember(toy.small_table())
    assert len(caught) == 1


def test_writers_at_once_lose_nothing():
    tables = [toy.small_table(workload=Workload.of(Chain.of((8, width, 8)))) for width in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store.remember, tables))
    assert set(found().series) == {key for table in tables for key in table.series}


def test_a_write_that_dies_leaves_the_old_file(monkeypatch):
    store.remember(marked(1))

    def die(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", die)
    with pytest.raises(KeyboardInterrupt):
        store.remember(marked(2))
    assert found().series[EAGER].host_us == 1
    assert [path.suffix for path in store.cache_folder().iterdir() if path.suffix != ".lock"] == [".json"]
