"""A table as the first release wrote it. Every release must open it whole, so never replace the file."""

import gzip
import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import mlpfuse
from mlpfuse.cost import schema, store
from mlpfuse.cost.table import Series
from mlpfuse.ir.chain import Chain
from mlpfuse.ir.workload import Workload
from tests.cost import toy

DATA = gzip.decompress((Path(__file__).parent / "released_h100.json.gz").read_bytes())
SMALL = (Path(__file__).parent / "version1.json").read_bytes()  # It also has a `timed` entry.
SECTIONS = ("series", "failures", "timed")


@pytest.fixture(autouse=True)
def _first_revisions(monkeypatch):
    toy.set_revisions(monkeypatch, triton=1, cuda=1, tcnn=1)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "h100.json").write_bytes(DATA)
    return tmp_path / "h100.json"


def name_of(entry):
    """A dtype that depends on autocast is written back as the one that it has in the entry's mode."""
    if "block" in entry:
        casts = "autocast" in entry["mode"]
        block = entry["block"].replace("gives=wide", "gives=fp32" if casts else "gives=first")
        block = re.sub(r"(by=\S+) gives=first", r"\1", block)
        entry = entry | {"block": block, "mode": entry["mode"].removesuffix("/autocast")}
    return tuple(
        entry.get(name) or None for name in ("chain", "block", "mode", "training", "backend", "setting")
    )


def named(key):
    return name_of(schema.workload_fields(key.workload) | {"backend": key.backend, "setting": key.config})


def series_of(entry):
    numbers = {name: entry[name] for name in Series.__annotations__ if name in entry}
    return Series(**numbers | {"rows": tuple(entry["rows"]), "device_us": tuple(entry["device_us"])})


def entries(data):
    return {section: {name_of(one): one for one in json.loads(data)[section]} for section in SECTIONS}


@pytest.mark.parametrize(
    ("data", "counts"), [(DATA, [1470, 2, 0]), (SMALL, [3, 1, 1])], ids=["h100", "small"]
)
def test_every_entry_opens_with_its_numbers_and_survives_a_round_trip(data, counts):
    table, stored = schema.read_table(schema.document(data, "released")), entries(data)
    assert [len(stored[section]) for section in SECTIONS] == counts and not table.aside
    assert {named(key): one for key, one in table.series.items()} == {
        name: series_of(entry) for name, entry in stored["series"].items()
    }
    assert {named(key): why for key, why in table.failures.items()} == {
        name: entry["reason"] for name, entry in stored["failures"].items()
    }
    assert set(map(named, table.timed)) == set(stored["timed"])
    written = entries(schema.dumps(table))
    for section, own in stored.items():
        texts = {"block": None, "mode": None}  # The names hold these.
        assert {name: one | texts for name, one in written[section].items()} == {
            name: one | texts for name, one in own.items()
        }


def explain(path):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    x = torch.empty(2**20, 32, dtype=torch.float16, device="meta")
    with torch.no_grad():
        (chain,) = mlpfuse.explain(model.to("meta").half(), x, gpu="h100", profile=path).chains
    return chain


def test_it_plans(path):
    chain = explain(path)
    assert chain.backend in ("triton", "cuda") and chain.speedup > 3


@pytest.mark.parametrize(
    ("risen", "chosen"), [(["triton"], "cuda"), (["cuda"], "triton"), (["cuda", "tcnn", "triton"], "torch")]
)
def test_it_opens_and_plans_when_revisions_rise(path, monkeypatch, risen, chosen):
    toy.set_revisions(monkeypatch, **dict.fromkeys(risen, 2))
    count = sum(one["backend"] in risen for section in entries(DATA).values() for one in section.values())
    chain = explain(path)
    assert chain.backend == chosen and f"set aside {count:,} of the table's entries" in chain.reason
    assert all(f"{name} revision 1 where this release has 2" in chain.reason for name in risen)


def test_a_later_release_adds_to_it_and_loses_nothing(path, monkeypatch):
    before = store.read(path)
    with monkeypatch.context() as later:
        toy.set_revisions(later, triton=2, cuda=2)
        news = toy.small_table(before.gpu, Workload.of(Chain.of((5, 6, 7))))
        news.revisions = {"triton": 2, "cuda": 2}
        store.add(path, news)
        assert news.series.items() <= store.read(path).series.items()
    after = store.read(path)
    assert before.series.items() <= after.series.items() and after.failures == before.failures
    assert len(after.series) == len(before.series) + 1 and len(after.aside) == 2
