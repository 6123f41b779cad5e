"""A writer whose values are right still fails on each rule for writers that it breaks."""

import re
import shutil

import pytest

from ptfmt._conformance.runner import run_writer
from tests.support.archives import edit_pickle, unzipped, zipped
from tests.support.conformance import BY_NAME, conformance, python, selecting, verdicts
from tests.support.damage import flipped

VECTOR, NEG = "valid/dense/vector", "valid/views/neg"
COPY = python("-Sc", "import shutil, sys; shutil.copyfile(*sys.argv[1:])", "{in}", "{out}")


def result_of(name, change=None, *, exact=False):
    class Writer:
        def write(self, case, target):
            if change is None:
                shutil.copyfile(case.path, target)
            else:
                target.write_bytes(change(case.path.read_bytes()))

    return run_writer(Writer(), [BY_NAME[name]], False, 1, exact=exact).results[0]


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("containers/tar", "not a zip"),
        ("containers/legacy", "not a zip"),
        ("containers/deflated", "compressed"),
        ("containers/stale_format_version", ".format_version"),
        ("values/protocol_4", "FRAME"),
        ("values/bytes_empty_call", "builtins.bytes"),
        ("sparse/csr_old_name", "_rebuild_sparse_csr_tensor"),
        ("dense/form_v1", "not by torch._utils._rebuild_tensor_v2"),
        ("dense/form_v3_float32", "not by torch._utils._rebuild_tensor_v2"),
    ],
)
def test_copying_what_only_a_reader_may_take_is_wrong(name, note):
    result = result_of(f"valid/{name}")
    assert result.verdict == "wrong"
    assert note in result.note


@pytest.mark.parametrize(
    "name", ["stored", "alignment_24", "no_crc", "keys_out_of_order", "big_endian_int16"]
)
def test_copying_what_a_writer_may_emit_is_right(name):
    assert result_of(f"valid/containers/{name}").verdict == "right"


def loose(data, prefix="archive/", **more):
    """The records, zipped by another tool and so without their promise of a layout."""
    records = {name.partition("/")[2]: payload for name, payload in unzipped(data).items()}
    del records[".format_version"]
    return zipped({prefix + name: payload for name, payload in (records | more).items()})


def with_unset_flag(data):
    """torch goes by the key alone, so the values are still right."""
    return loose(edit_pickle(data, lambda p: re.sub(rb"(?s)(negq.)\x88", b"\\1\x89", p)))


def with_keys_out_of_order(data):
    records = unzipped(data)
    records["archive/data/7"] = records.pop("archive/data/0")
    return edit_pickle(zipped(records), lambda p: p.replace(b"X\1\0\0\0000", b"X\1\0\0\0007"))


@pytest.mark.parametrize(
    ("name", "change", "note"),
    [
        (VECTOR, lambda data: loose(data, ""), "one prefix"),
        (VECTOR, lambda data: loose(data, "outer/archive/"), "directly under the prefix"),
        (VECTOR, lambda data: loose(data, "outer\\archive/"), "backslash"),
        (VECTOR, lambda data: flipped(loose(data, notes=b"unused"), b"unused"), "CRC"),
        (VECTOR, lambda data: data[:14] + b"junk" + data[18:], "local header"),
        (VECTOR, lambda data: re.sub(rb"(?s)(PK\x07\x08)....", rb"\1junk", data), "descriptor"),
        (VECTOR, with_keys_out_of_order, ".format_version"),
        (NEG, with_unset_flag, "flag"),
    ],
)
def test_each_other_rule(name, change, note):
    assert result_of(name, loose).verdict == "right"
    result = result_of(name, change)
    assert result.verdict == "wrong"
    assert note in result.note


def test_exact_asks_for_torchs_bytes_where_the_case_has_them():
    assert result_of(VECTOR, exact=True).verdict == "right"
    assert "not torch's from byte 4 on" in result_of(VECTOR, loose, exact=True).note
    assert result_of("valid/containers/alignment_24", loose, exact=True).verdict == "right"


def test_the_command_takes_exact(capsys):
    code = "import sys; open(sys.argv[2], 'wb').write(open(sys.argv[1], 'rb').read() + b'!')"
    longer = python("-Sc", code, "{in}", "{out}")
    for writer, flags, verdict in [
        (COPY, ["--exact"], "right"),
        (longer, [], "right"),
        (longer, ["--exact"], "wrong"),
    ]:
        _, entries = conformance(capsys, "--writer", writer, *flags, *selecting(VECTOR))
        assert verdicts(entries) == {VECTOR: verdict}


def test_the_cases_give_the_flags():
    (_, tensor), *_ = BY_NAME["valid/views/neg_conj"].value["items"]
    assert (tensor["details"]["conj"], tensor["details"]["neg"]) == (True, True)
