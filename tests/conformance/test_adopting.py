"""What another project uses in its CI: claims, refusals, known misses and exported cases."""

import hashlib
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ptfmt._conformance.comparison import difference
from tests.support.conformance import BY_NAME, CASES, conformance, python, selecting, toy, verdicts

VECTOR, COO = "valid/dense/vector", "valid/sparse/coo"
TRANSPOSED, OVERRUN = "valid/views/transposed", "invalid/views/size_overrun"
BAD_INDEX = "invalid/sparse/coo_index_negative"


def reader(otherwise):
    """It is right on the dense tier, and runs `otherwise` for any other case."""
    script = f"""import pathlib, sys
path = pathlib.Path(sys.argv[1])
if path.parent.name == 'dense':
    print(path.with_suffix('.json').read_text())
else:
    {otherwise}"""
    return python("-Sc", script, "{}")


REFUSING = reader("""print('{"refused": "only dense"}')""")


@pytest.mark.parametrize("status", [0, 1])
def test_a_refusal_in_words(capsys, status):
    program = reader(f"""print('{{"refused": "no views"}}'); sys.exit({status})""")
    _, entries = conformance(capsys, "--reader", program, "--claim", "views", *selecting(OVERRUN))
    assert entries[OVERRUN] == {
        "name": OVERRUN,
        "verdict": "refused",
        "passed": True,
        "note": "no views",
    }


def test_a_writer_can_refuse_in_words(capsys):
    program = python("-Sc", """print('{"refused": "no"}')""", "{out}")
    status, entries = conformance(capsys, "--writer", program, "--claim", "dense", *selecting(COO))
    assert (status, verdicts(entries)) == (0, {COO: "refused"})


def test_a_syntax_error_is_no_refusal_under_a_claim(capsys):
    words = "--reader", python("-Sc", "def", "{}"), *selecting(OVERRUN)
    assert conformance(capsys, *words)[0] == 0
    status, entries = conformance(capsys, *words, "--claim", "views")
    assert (status, verdicts(entries)) == (1, {OVERRUN: "crashed"})
    assert "SyntaxError" in entries[OVERRUN]["note"]


@pytest.mark.parametrize(("claim", "status"), [("dense", 0), ("sparse", 1)])
def test_only_a_claimed_tier_must_be_read(capsys, claim, status):
    words = "--reader", REFUSING, "--claim", claim, *selecting(VECTOR, COO, BAD_INDEX)
    found, entries = conformance(capsys, *words)
    assert found == status
    assert [entry["passed"] for entry in entries.values()] == [True, not status, True]
    assert entries[COO].get("excuse") == (None if status else "unclaimed")


@pytest.mark.parametrize("name", [COO, BAD_INDEX])
def test_a_wrong_answer_fails_outside_the_claim_too(capsys, name):
    program = reader("""print('{"version": 1, "value": {"type": "none"}}')""")
    status, entries = conformance(capsys, "--reader", program, "--claim", "dense", *selecting(name))
    assert (status, verdicts(entries)) == (1, {name: "wrong"})


def test_the_reports_follow_the_claim(cli):
    words = "conformance", "--reader", REFUSING, "--claim", "dense", *selecting(VECTOR, COO)
    report = cli(*words, "--json").json
    assert report["claims"] == ["dense"]
    tiers = report["suites"][0]["tiers"].values()
    assert [(tier["passed"], tier["correct"]) for tier in tiers] == [(True, True), (True, False)]
    assert "2 of 2 cases pass, 1 of them refused outside the claim" in cli(*words).out
    suites = ElementTree.fromstring(cli(*words, "--junit").out)
    assert [(s.get("failures"), s.get("skipped")) for s in suites] == [("0", "0"), ("0", "1")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("listed", "failing"),
    [
        (f"{TRANSPOSED}\n{COO}", []),
        (f"\ufeff# Known.\r\n\r\n wrong  {TRANSPOSED}: byte 4\r\nrefused {COO} # Later.", []),
        (f"{TRANSPOSED}\n{COO}\nvalid/views/neg", []),
        (COO, [TRANSPOSED]),
        (f"refused {TRANSPOSED}\n{COO}", [TRANSPOSED]),
        (f"{TRANSPOSED}\n{COO}\n{VECTOR}", [VECTOR]),
    ],
)
def test_known_misses(capsys, tmp_path, listed, failing):
    (tmp_path / "known").write_bytes(listed.encode())
    words = "--reader", toy("strides"), *selecting(VECTOR, TRANSPOSED, COO)
    status, entries = conformance(capsys, *words, "--expect", str(tmp_path / "known"))
    assert [name for name, entry in entries.items() if not entry["passed"]] == failing
    assert status == bool(failing)


def test_a_listed_case_that_passes_is_a_failure_in_every_report(cli):
    Path("known").write_text(VECTOR)
    words = "conformance", "--reader", toy(), "--expect", "known", *selecting(VECTOR)
    assert "take it off the list" in cli(*words, status=1).out
    assert ElementTree.fromstring(cli(*words, "--junit", status=1).out)[0].get("failures") == "1"


def test_wrong_usage(cli):
    Path("typo").write_text(f"{VECTOR}\nvalid/dense/vectr")
    Path("wide").write_text(VECTOR, encoding="utf-16")
    for words, complaint in [
        (["--expect", "typo"], "line 2"),
        (["--expect", "wide"], "UTF-8"),
        (["--expect", "typo", "--reader", toy(), "--writer", "cp {in} {out}"], "apart"),
        (["--exact"], "--writer"),
        (["--claim", "views", "--tier", "dense"], "claimed"),
        (["--export", "."], "other files"),
        (["--export", "out", "--json"], "only one"),
    ]:
        assert complaint in cli("conformance", *words, status=2).err


def test_export(cli):
    cli("conformance", "--export", "kit/cases", "--tier", "meta")
    cli("conformance", "--export", "kit/cases")
    folder = Path("kit/cases")
    manifest = json.loads((folder / "manifest.json").read_bytes())
    assert (manifest["format"], manifest["version"]) == ("ptfmt-cases", 1)
    assert [entry["name"] for entry in manifest["cases"]] == [case.name for case in CASES]
    for entry, case in zip(manifest["cases"], CASES, strict=True):
        data = (folder / entry["file"]).read_bytes()
        assert data == case.path.read_bytes()
        assert entry["sha256"] == hashlib.sha256(data).hexdigest()
        assert entry["valid"] == ("value" in json.loads((folder / entry["json"]).read_bytes()))


def test_a_flag_may_be_left_out_but_not_given_wrongly():
    (_, tensor), *_ = BY_NAME["valid/views/neg"].value["items"]

    def with_flags(**flags):
        details = {name: value for name, value in tensor["details"].items() if name != "neg"}
        return tensor | {"details": details | flags}

    assert difference(tensor, with_flags(), strict=True) is None
    assert difference(tensor, with_flags(neg=True, conj=False), strict=True) is None
    assert "neg" in difference(tensor, with_flags(neg=False))
    assert "conj" in difference(tensor, with_flags(conj=True))


def test_a_flat_reader_lists_each_of_two_equal_tensors():
    (_, tensor), *_ = BY_NAME[VECTOR].value["items"]
    expected = {"type": "list", "items": [tensor, dict(tensor)]}

    def listing(*nodes):
        return {"type": "tensors", "items": [[str(n), node] for n, node in enumerate(nodes)]}

    assert difference(expected, listing(tensor, tensor)) is None
    assert "left out" in difference(expected, listing(tensor))
    assert "altered" in difference(expected, listing(tensor, tensor | {"details": {"offset": 9}}))


def test_a_flat_reader_may_list_a_storage():
    value = BY_NAME["valid/views/storage_untyped"].value
    (_, storage), *_ = value["items"]
    listed = {"type": "tensor", "dtype": "uint8", "data": storage["data"]}
    assert difference(value, {"type": "tensors", "items": [["x", listed]]}) is None
