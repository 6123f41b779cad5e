"""ptfmt passes every case, as a reader and as a writer, and `dump` prints the cases' JSON."""

import hashlib
import json
import pickle

import numpy as np
import pytest

import ptfmt
from ptfmt._cli import main
from ptfmt._conformance.runner import run_ptfmt
from tests.support.archives import with_pickle
from tests.support.arrays import ML_NAMES
from tests.support.conformance import BY_NAME, CASES, conformance, name_of, python, selecting
from tests.test_corpus import SEVERAL_SAVES


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_ptfmt_passes(case):
    if case.matches("conj_complex32") and "complex32" not in ML_NAMES:
        pytest.skip("needs ml_dtypes 0.6")
    reads, writes = run_ptfmt([case])
    found = [(result.verdict, result.note) for result in reads.results + writes.results]
    if not ML_NAMES and all(v == "refused" and "needs ml_dtypes" in note for v, note in found):
        pytest.skip("needs ml_dtypes")
    if case.valid:
        assert found == [("right", "")] * 2
    else:
        assert [verdict for verdict, _ in found] == ["refused"]


def test_the_command_tests_ptfmt_by_default(capsys):
    assert main(["conformance", "--tier", "meta"]) == 0
    titles = [line for line in capsys.readouterr().out.splitlines() if line.startswith("ptfmt")]
    assert titles == [f"ptfmt {ptfmt.__version__} {role}" for role in ("reads", "writes")]


def dump(capsys, path):
    assert main(["dump", str(path)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("name", ["views/neg_conj", "dense/training_state", "values/cycle_dict"])
def test_dump_prints_the_cases_json(capsys, name):
    case = BY_NAME[f"valid/{name}"]
    assert json.loads(dump(capsys, case.path)) == {"version": 1, "value": case.value}


def test_dump_gives_long_data_by_its_hash(capsys, tmp_path):
    array = np.arange(3_000_000, dtype="<f4").reshape(1000, -1).T
    ptfmt.save(array, tmp_path / "big.pt")
    value = json.loads(dump(capsys, tmp_path / "big.pt"))["value"]
    assert value["sha256"] == hashlib.sha256(array.tobytes()).hexdigest()


def test_dump_prints_nothing_for_a_damaged_file(capsys):
    assert main(["dump", str(BY_NAME["invalid/containers/storage_crc"].path)]) == 1
    printed = capsys.readouterr()
    assert not printed.out
    assert "storage_crc.pt" in printed.err


def test_dump_takes_the_deepest_structure(capsys, tmp_path):
    (tmp_path / "deep.pt").write_bytes(with_pickle(b"}K\1" * 500 + b"N" + b"s" * 500 + b"."))
    assert dump(capsys, tmp_path / "deep.pt").count('"type": "dict"') == 500


def test_dump_does_not_unfold_what_is_shared(capsys, tmp_path):
    tree = [0]
    for _ in range(20):
        tree = [tree, tree]
    (tmp_path / "shared.pt").write_bytes(with_pickle(pickle.dumps(tree, protocol=2)))
    assert dump(capsys, tmp_path / "shared.pt").count('"type": "ref"') == 20


def digests(value):
    """Each dense tensor in a description, in the form that the corpus lists them."""
    if isinstance(value, dict) and value.get("type") == "tensor":
        hashed = value.get("sha256") or hashlib.sha256(bytes.fromhex(value["data"])).hexdigest()
        yield f"{value['dtype']}:{'x'.join(map(str, value['shape']))}:{hashed[:12]}"
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from digests(item)


@pytest.mark.corpus
def test_dump_holds_every_tensor_that_torch_finds_in_the_corpus(capsys, corpus):
    listed = json.loads((corpus / "public" / "expected.json").read_bytes())
    for name, facts in listed.items():
        if facts["tensors"] is not None:
            path = corpus / "public" / name
            first_save = path / "0" if name == SEVERAL_SAVES else path  # torch reads no further.
            found = set(digests(json.loads(dump(capsys, first_save))))
            assert found >= set(facts["tensors"]), name


def test_dump_serves_as_a_reader(capsys):
    reader = python("-m", "ptfmt", "dump", "{}")
    cases = selecting("views/tied", "views/size_overrun")
    assert conformance(capsys, "--reader", reader, "--strict", *cases)[0] == 0
