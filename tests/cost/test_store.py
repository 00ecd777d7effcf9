import errno
import json
import multiprocessing
import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from mlpfuse.autotune import planner
from mlpfuse.cost import gpus, store
from mlpfuse.cost.table import Candidate, TableError
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from mlpfuse.options import Options
from tests.cost import toy

EAGER = Candidate(toy.FIELD, "torch")
SIBLING = replace(toy.GPU, name="Toy T100 PCIe", sm_count=90)


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "shipped_folder", lambda: tmp_path / "shipped")
    toy.install(monkeypatch)
    return tmp_path / "shipped"


def marked(host_us):
    table = toy.small_table()
    table.series[EAGER] = replace(table.series[EAGER], host_us=host_us)
    return table


def found():
    return store.combine(toy.GPU, store.tables_for(toy.GPU))


def planner_on_toy_gpu(monkeypatch, **options):
    monkeypatch.setattr(planner, "gpu_of", lambda device: toy.GPU)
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
    assert found().series[EAGER].host_us == store.resolve("t100 sxm").series[EAGER].host_us == 3
    assert set(found().series) == set(other.series)  # An earlier table hides only the entries that it has.
    named = planner_on_toy_gpu(monkeypatch, profile=str(toy.write(tmp_path / "c.json", marked(4))))
    assert named.estimator.table.series[EAGER].host_us == 4


def test_what_the_user_names_must_be_there(shipped, tmp_path, monkeypatch):
    toy.write(shipped / "t100.json", toy.small_table())
    with pytest.raises(TableError, match="'a100': there are tables for Toy T100 SXM"):
        store.resolve("a100")
    with pytest.raises(TableError, match=r"absent\.json: cannot be read"):
        store.resolve(str(tmp_path / "absent.json"))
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


@pytest.fixture(params=["profile", "MLPFUSE_PROFILES", "cache", "shipped"])
def place(request, shipped, tmp_path, monkeypatch):
    """A table's path, and the options with which it is found."""
    path = {"cache": store.cache_file(toy.GPU), "shipped": shipped / "t.json"}.get(request.param)
    path = toy.write(path or tmp_path / "t.json", toy.small_table())
    if request.param == "MLPFUSE_PROFILES":
        monkeypatch.setenv("MLPFUSE_PROFILES", str(path))
    return path, {"profile": str(path)} if request.param == "profile" else {}


def test_timings_of_other_kernels_are_set_aside(place, monkeypatch):
    (path, options), then = place, toy.REVISIONS["triton"]
    before = path.read_text()
    monkeypatch.setitem(toy.REVISIONS, "triton", then + 1)
    chooser = planner_on_toy_gpu(monkeypatch, measure=False, **options)
    decision = chooser.decide(toy.FIELD, 4096)
    assert list(chooser.estimator.table.series) == [EAGER] and decision.backend == "torch"
    assert f"set aside 2 of the table's entries: triton revision {then} where" in decision.reason
    assert path.read_text() == before


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (":relu", ":swish", "unknown activation 'swish'"),
        ("wide", "huge", "unknown triton config 'huge'"),
        ("triton", "cutlass", "unknown backend 'cutlass'"),
    ],
)
def test_an_unknown_entry_costs_only_itself_and_outlives_a_rewrite(place, monkeypatch, old, new, why):
    path, options = place
    document = json.loads(path.read_text())
    document["series"].append(entry := json.loads(json.dumps(document["series"][-1]).replace(old, new)))
    path.write_bytes(json.dumps(document, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    chooser = planner_on_toy_gpu(monkeypatch, **options)
    decision = chooser.decide(toy.FIELD, 4096)
    assert chooser.estimator.table.series == toy.small_table().series and decision.backend == "triton"
    assert decision.reason.endswith(f"set aside 1 of the table's entries: {why} (1)")
    store.add(path, marked(1))
    assert entry in json.loads(path.read_text())["series"]


def test_a_later_kind_of_series_need_not_have_todays_fields(place, monkeypatch):
    path, options = place
    document = json.loads(path.read_text())
    document["series"].append({"backend": "triton", "attention": "8x8", "tokens": [1], "us": [2.0]})
    path.write_text(json.dumps(document))
    table = planner_on_toy_gpu(monkeypatch, **options).estimator.table
    assert table.series == toy.small_table().series and len(table.aside) == 1


def test_releases_that_share_a_cache_each_keep_their_own_timings(monkeypatch):
    fused, gone = Candidate(toy.FIELD, "triton", "wide"), Candidate(toy.FIELD, "triton", "narrow")
    tables = {}
    for revision in (1, 3, 2):
        monkeypatch.setitem(toy.REVISIONS, "triton", revision)
        assert list(found().series) == [EAGER] * bool(tables)
        table = tables[revision] = toy.table_of([EAGER, fused])
        table.series[fused] = replace(table.series[fused], host_us=revision)
        table.failures[gone], table.timed = f"in {revision}", {Candidate(toy.FIELD, "triton")}
        store.remember(table)
    for revision, table in tables.items():
        monkeypatch.setitem(toy.REVISIONS, "triton", revision)
        store.remember(toy.table_of([]))
        kept, document = found(), json.loads(store.cache_file(toy.GPU).read_text())
        assert (kept.series, kept.failures, kept.timed) == (table.series, table.failures, table.timed)
        # A release that knows nothing of the other revisions finds only those of the header.
        assert document["revisions"] == {"triton": revision} and len(document["series"]) == 2
        assert len(document["other_revisions"]) == 6 and not kept.note


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "the file is empty"),
        (lambda text: text[:300], "line .* cut short"),
        (lambda text: text.replace('"rows":[8,', '"rows":["8",'), r"series\[0\]\.rows"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "schema: 2 .*upgrade"),
    ],
)
def test_a_bad_file_that_is_named_is_an_error(tmp_path, monkeypatch, variable, damage, words):
    path = toy.write(tmp_path / "mine.json", toy.small_table())
    path.write_text(broken := damage(path.read_text()))
    monkeypatch.setenv("MLPFUSE_PROFILES", str(path) * variable)
    with pytest.raises(TableError, match=rf"mine\.json: {words}"):
        planner_on_toy_gpu(monkeypatch, profile=None if variable else str(path))
    assert path.read_text() == broken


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


def test_a_read_only_home_still_finds_its_tables(shipped, tmp_path, monkeypatch):
    def refuse(path, *args, **kwargs):  # Permissions do not bind root.
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    toy.write(shipped / "t100.json", marked(1))
    monkeypatch.delenv("MLPFUSE_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.warns(RuntimeWarning, match="Read-only.*home.*MLPFUSE_CACHE"):
        store.remember(marked(2))
    assert found().series[EAGER].host_us == 1


def in_processes(*works):
    """Their exit codes."""
    processes = [multiprocessing.get_context("fork").Process(target=work) for work in works]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_ranks_that_write_at_once_lose_nothing():
    tables = [toy.small_table(workload=Workload.of(Chain.of((8, width, 8)))) for width in range(1, 17)]
    ranks = [lambda rank=rank: list(map(store.remember, tables[rank::4])) for rank in range(4)]
    assert in_processes(*ranks) == [0] * 4
    assert set(found().series) == {key for table in tables for key in table.series}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_writer_that_is_killed_leaves_the_old_file_and_no_lock():
    def killed():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        store.remember(marked(2))

    store.remember(marked(1))
    assert in_processes(killed) == [-signal.SIGKILL]
    assert [table.series[EAGER].host_us for table in store.all_tables()] == [1]
    store.remember(marked(3))
    assert found().series[EAGER].host_us == 3
