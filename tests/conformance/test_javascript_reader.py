"""The JavaScript reader shows that the specification is enough, and its mutants that it binds."""

import shlex
import shutil

import pytest

from tests.support.cases import ROOT
from tests.support.conformance import BY_NAME, conformance, selecting, verdicts

pytestmark = pytest.mark.skipif(shutil.which("node") is None, reason="needs node")

READER = ROOT / "examples" / "reader.mjs"
CLAIMS = "--claim", "dense", "--claim", "views", "--claim", "dtypes"

# Each mutant has its replacements, and the verdict that it must get on the cases that catch it.
MUTANTS = {
    "no zip64": (
        {
            "  applyZip64Field(entry, extra);\n": "",
            "if (locator.u32() === ZIP64_LOCATOR)": "if (false)",
        },
        {
            "valid/dense/zip64_end_record": "refused",
            "valid/dense/zip64_offsets": "refused",
            "valid/dense/zip64_sizes": "refused",
        },
    ),
    "strides ignored": (
        {"storage.bytes.copy(": "element = offset + i;\n    storage.bytes.copy("},
        {"valid/views/transposed": "wrong", "valid/views/step": "wrong"},
    ),
    "neg ignored": (
        {"  if (tensor.neg) negate(bytes, tensor.dtype);\n": ""},
        {"valid/views/neg": "wrong", "valid/views/neg_integer": "wrong"},
    ),
}


def claim(capsys, reader, *names):
    """The exit status and the verdicts on these cases, or on all if none is named."""
    command = shlex.join(["node", str(reader), "{}"])
    status, entries = conformance(capsys, "--reader", command, *CLAIMS, *selecting(*names))
    return status, verdicts(entries)


def mutate(folder, replacements):
    source = READER.read_text(encoding="utf-8")
    for old, new in replacements.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = folder / "mutant.mjs"
    path.write_text(source, encoding="utf-8")
    return path


@pytest.mark.slow
def test_the_claim_holds_on_every_case(capsys):
    status, found = claim(capsys, READER)
    assert found.keys() == BY_NAME.keys()
    assert {name for name in found if found[name] not in ("right", "refused")} == set()
    assert status == 0


def test_the_claim_holds_on_a_few_cases(capsys):
    expected = {
        "valid/dense/state_dict_sequential": "right",
        "valid/views/neg_conj": "right",
        "valid/dtypes/uint64_edges": "right",
        "valid/sparse/coo": "refused",
        "invalid/views/stride_wraps": "refused",
        "invalid/containers/storage_crc": "refused",
    }
    assert claim(capsys, READER, *expected) == (0, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_fails_where_the_reader_passes(capsys, tmp_path, name):
    replacements, misses = MUTANTS[name]
    assert claim(capsys, READER, *misses) == (0, dict.fromkeys(misses, "right"))

    # The mutant still reads a plain file, so it fails for its one fault.
    expected = {"valid/dense/matrix": "right", **misses}
    assert claim(capsys, mutate(tmp_path, replacements), *expected) == (1, expected)


def test_a_bug_is_a_crash_and_not_a_refusal(capsys, tmp_path):
    mutant = mutate(tmp_path, {"let count = 1n;": "let count = undeclared;"})
    case = "invalid/views/size_overrun"
    assert claim(capsys, mutant, case) == (1, {case: "crashed"})
