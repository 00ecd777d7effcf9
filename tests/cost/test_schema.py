import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlpfuse.cost import notation, schema
from mlpfuse.cost.table import Candidate, Series, TableError, interpolate
from mlpfuse.ir.activations import ACTIVATIONS, Activation
from mlpfuse.ir.chain import Chain, Layer
from mlpfuse.ir.workload import Workload
from tests.cost import toy

TEXT = (Path(__file__).parent / "version1.json").read_text()


@pytest.fixture(autouse=True)
def _first_revision(monkeypatch):
    toy.set_revisions(monkeypatch, triton=1)


def load(text):
    return schema.read_table(schema.document(text if isinstance(text, bytes) else text.encode(), "t.json"))


def changed(path, value):
    document = node = json.loads(TEXT)
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    return json.dumps(document)


def test_version_1_is_still_read():
    table = load(TEXT)
    plain = Chain((Layer(32, 64, True, Activation("relu")), Layer(64, 3, False)))
    sine = Chain((Layer(2, 16, False, Activation("sin", 30, 20, 0.5, -1e-5)), Layer(16, 1)))
    lowered = replace(Workload.of(sine, "tf32", training=True), precision="fp16")
    assert table.gpu == toy.GPU and table.revisions == {"triton": 1}
    assert table.series == {
        Candidate(Workload.of(plain), "torch"): Series((8, 4096, 2**20), (6, 9.5, 400), 50),
        Candidate(Workload.of(plain), "triton", "narrow"): Series((8, 2**20), (3, 40), 15, 8, 0.01, 3e-4),
        Candidate(lowered, "triton", "a+b"): Series((8,), (12,), 90, 0, 0, 3e-4, 5e-4, True),
    }
    assert table.failures == {Candidate(Workload.of(plain), "triton", "wide"): "out of shared memory"}
    assert table.timed == {Candidate(Workload.of(plain, "bf16-autocast"), "triton")}
    assert load(schema.dumps(table)) == table


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-16"),
        json.dumps(json.loads(TEXT), indent="\t", sort_keys=True),
        TEXT.replace("1048576", "1.048576e6"),
        changed(["added_later"], {"by": "a newer release"}),
    ],
    ids=["bom", "crlf", "utf-16", "reformatted", "exponents", "unknown field"],
)
def test_a_file_saved_again_reads_the_same(data):
    assert load(data) == load(TEXT)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("", "empty"),
        (TEXT[:400], "cut short"),
        ("[]", "the top level"),
        ("[" * 100_000, "nested too deeply"),
        (b"\x80\x04\x95pickle", "not Unicode"),
        (TEXT.replace('"host_us":50', '"host_us":50,"host_us":5'), '"host_us" is given twice'),
        (changed(["schema"], 2), "upgrade mlpfuse"),
        (changed(["card", "name"], ""), "card.name"),
        (changed(["card", "capability"], [9]), "card.capability"),
        (changed(["card", "sm_count"], True), "card.sm_count"),
        (changed(["series"], None), "series: missing"),
        (changed(["series", 1], 7), "series[1]: expected an object"),
        (changed(["series", 1, "device_us"], [3]), "series[1].device_us: 1 times for 2"),
        (changed(["series", 1, "device_us"], [3, float("nan")]), "series[1].device_us"),
        (changed(["series", 1, "device_us"], [0, 1]), "series[1].device_us"),
        (changed(["series", 1, "rows"], [8, 8]), "series[1].rows"),
        (changed(["series", 1, "host_us"], "15"), "series[1].host_us"),
        (changed(["series", 1, "chain"], 32), "series[1].chain: expected text"),
        (changed(["series", 1, "chain"], None), "series[1].chain: missing"),
        (changed(["series", 1, "chain"], "32 0"), "series[1].chain"),
        (changed(["series", 1, "mode"], ""), "series[1].mode"),
        (changed(["revisions", "triton"], "1"), "revisions.triton"),
        (changed(["other_revisions"], [{"list": "series"}]), "other_revisions[0].entry: missing"),
        (changed(["series", 1, "backend"], "TRITON"), "series[1].backend"),
        (changed(["series", 1], {**json.loads(TEXT)["series"][0], "host_us": 1}), "an earlier series"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else None,
)
def test_a_bad_file_names_itself_and_the_field(data, words):
    with pytest.raises(TableError, match=r"^t\.json: ") as caught:
        load(data)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"chain": "32 64:swish"}, "unknown activation 'swish'"),
        ({"chain": "hash(16) 64 3"}, "unknown chain 'hash(16) 64 3'"),
        ({"block": "input width=8; teleport 0"}, "unknown op 'teleport'"),
        ({"mode": "fp8"}, "unknown mode 'fp8'"),
        ({"backend": "cutlass"}, "unknown backend 'cutlass'"),
        ({"chain": ..., "tree": "3 4"}, "unknown kind of workload"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("section", ["series", "failures", "timed"])
def test_an_entry_of_another_release_is_set_aside_and_written_back(section, fields, why):
    document, known = json.loads(TEXT), load(TEXT)
    entry = {name: value for name, value in (document[section][0] | fields).items() if value is not ...}
    document[section].insert(0, entry)
    table = load(json.dumps(document))
    assert (table.series, table.failures, table.timed) == (known.series, known.failures, known.timed)
    assert table.note == f"set aside 1 of the table's entries: {why} (1)"
    assert entry in json.loads(schema.dumps(table))[section] and load(schema.dumps(table)) == table


def test_fields_of_a_later_release_are_written_back():
    document = json.loads(changed(["series", 0, "joules"], [1, 2])) | {'a "list"': [{"of": None}]}
    written = json.loads(schema.dumps(load(json.dumps(document))))
    assert document["series"][0] in written["series"] and written['a "list"'] == [{"of": None}]


def test_the_note_stays_short():
    document = json.loads(TEXT)
    document["timed"] += [document["timed"][0] | {"mode": f"fp{index}x\n" * 500} for index in range(50)]
    note = load(json.dumps(document)).note
    assert "50 of" in note and note.endswith("and 45 more causes") and len(note) < 500 and note.isprintable()


def test_the_size_limit():
    assert load(TEXT.ljust(schema.MAX_BYTES)) == load(TEXT)
    with pytest.raises(TableError, match="16 MiB"):
        load(TEXT.ljust(schema.MAX_BYTES + 1))


_numbers = st.floats(allow_nan=False)
_kinds = st.sampled_from(list(ACTIVATIONS))
_activations = st.builds(Activation.of, _kinds) | st.builds(Activation, _kinds, *[_numbers] * 4)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 10**6), st.booleans(), _activations), min_size=1, max_size=4))
def test_any_chain_survives_its_notation(layers):
    inputs = [7, *(width for width, _, _ in layers)]
    chain = Chain(tuple(Layer(n_in, *layer) for n_in, layer in zip(inputs, layers, strict=False)))
    assert notation.parse_chain(notation.chain_text(chain)) == chain


def test_interpolation_is_log_log_and_then_linear():
    rows, times = (100, 10_000, 20_000), (10.0, 1000.0, 1900.0)
    found = [interpolate(rows, times, at) for at in (1, 100, 1000, 10_000, 30_000)]
    assert found == pytest.approx([10, 10, 100, 1000, 2800])
