"""Each limit beside a file just inside it, and small hostile files in a capped child process."""

import argparse
import dataclasses
import gzip
import os
import pickle
import re
import zipfile

import numpy as np
import pytest

import ptfmt
from tests.support import capped
from tests.support.archives import unzipped, zipped
from tests.support.marks import slow_unless
from tests.support.opcodes import (
    CANARY,
    LOAD_FROM_BYTES,
    call,
    checkpoint,
    dense,
    legacy_storage,
    name,
    put,
    records_of,
    value,
)
from tests.support.samples import SAMPLES, index_of

from .costly import COSTLY, MERSENNE, doubled

SECONDS, MIB = 5, 512
YARDSTICK_SECONDS = 0.2  # for a million of the simplest opcodes
QUICK = ["memo_index", "list_in_itself", "expanded_view", "gzip_many_members"]

TEXT = checkpoint(value("x" * 1000))
TWO_SHARDS = {
    "a.index.json": index_of(a="1.bin", b="2.bin"),
    **{
        f"{n}.bin": checkpoint(b"}" + value(key) + dense() + b"s")
        for n, key in ((1, "a"), (2, "b"))
    },
}

# field -> a file, and the least value with which it loads
EDGES = {
    "zip_entries": (TEXT, 3),
    "directory_bytes": (TEXT, sum(46 + len(path) for path in unzipped(TEXT))),
    "small_record_bytes": (SAMPLES["zip"], len("little")),
    "name_bytes": (checkpoint(name(f"{CANARY}.{'x' * 88}")), 100),
    "index_bytes": (SAMPLES["safetensors"], int.from_bytes(SAMPLES["safetensors"][:8], "little")),
    "shards": (zipped(TWO_SHARDS), 2),
    "nested_files": (gzip.compress(gzip.compress(TEXT)), 2),
    "pickle_bytes": (TEXT, 1008),
    "opcodes": (checkpoint(b"N" * 5000), 5002),
    "memo_entries": (checkpoint(b"N" + b"".join(map(put, range(3000)))), 3000),
    "stack_height": (checkpoint(b"N" * 5000), 5000),
    "object_bytes": (TEXT, 3 * 64 + 1000),
    "integer_bytes": (checkpoint(value(1 << 798)), 100),
    "key_nodes": (checkpoint(value({(1, (2, 3)): 0})), 5),
    "key_collisions": (checkpoint(value({MERSENNE * n: 0 for n in range(1, 11)})), 10),
    "depth": (checkpoint(b"]" * 20 + b"a" * 19), 20),
    "unfolded_nodes": (checkpoint(doubled(10)), 2047),
    "dimensions": (checkpoint(dense((1,) * 9, (1,) * 9)), 9),
    "expansion_bytes": (gzip.compress(TEXT), len(TEXT)),
    "repeated_bytes": (checkpoint(call("builtins.bytearray", value(b"x" * 1000))), 1000),
    "steps": (checkpoint(b"N" * 5000), 2 * 5002),
}


def test_every_limit_has_an_edge():
    assert {*EDGES, "expansion_ratio"} == {field.name for field in dataclasses.fields(ptfmt.Limits)}


@pytest.mark.parametrize("field", EDGES)
def test_a_limit_takes_its_edge_and_names_itself_past_it(field):
    file, least = EDGES[field]
    ptfmt.load(file, limits=ptfmt.Limits(**{field: least}, expansion_ratio=0))
    with pytest.raises(ptfmt.LimitError, match=re.escape(f"Limits({field}=")):
        ptfmt.load(file, limits=ptfmt.Limits(**{field: least - 1}, expansion_ratio=0))


def test_some_limits_grow_with_the_input():
    file, least = EDGES["expansion_bytes"]
    ptfmt.load(file, limits=ptfmt.Limits(expansion_bytes=least - 2 * len(file), expansion_ratio=2))
    long = checkpoint(b"N" * 5000 + value("x" * (1 << 20)))
    ptfmt.load(long, limits=ptfmt.Limits(steps=0))
    ptfmt.load(zipped(unzipped(long), zipfile.ZIP_DEFLATED), limits=ptfmt.Limits(steps=0))


def test_nested_files_share_one_budget():
    inner = call(LOAD_FROM_BYTES, value(legacy_storage()))
    limits = ptfmt.Limits(opcodes=100)
    ptfmt.load(checkpoint(inner), limits=limits)
    with pytest.raises(ptfmt.LimitError, match="opcodes"):
        ptfmt.load(checkpoint(inner * 4), limits=limits)


@pytest.mark.parametrize("bad", [-1, 1.5, None, True, "9"])
def test_a_limit_is_a_count(bad):
    with pytest.raises(ptfmt.UnsupportedError, match=r"Limits\.depth"):
        ptfmt.Limits(depth=bad)


HONEST = {
    "pairs": lambda: [(n % 200, n % 7) for n in range(104_000)],
    "empty lists": lambda: [[] for _ in range(174_000)],
    "flags": lambda: [True] * 1_040_000,
    "ids": lambda: dict.fromkeys(np.random.default_rng(0).integers(1 << 31, size=170_000).tolist()),
    "set of ids": lambda: set(range(0, 1 << 27, 1 << 10)),
    "records": lambda: [{"id": n, "box": [1, 2]} for n in range(34_000)],
}


@pytest.mark.slow
@pytest.mark.parametrize("label", HONEST)
def test_the_densest_honest_files_are_within_the_default_steps(label):
    """Just under 1 MiB is where a file has the fewest steps for each of its bytes."""
    plain = HONEST[label]()
    file = zipped(records_of(pickle.dumps(plain, 2)))
    assert 0.6 < len(file) / (1 << 20) < 1
    assert ptfmt.load(file) == plain


@pytest.mark.slow
def test_so_is_a_list_of_the_smallest_objects():
    file = zipped(records_of(pickle.dumps([argparse.Namespace(a=1) for _ in range(49_500)], 2)))
    assert 0.98 < len(file) / (1 << 20) < 1
    assert ptfmt.load(file)[-1].a == 1


@pytest.fixture(scope="module")
def measure():
    with capped.server() as measure:
        yield measure


def assert_cheap(measure, operation, path, expected):
    cost = measure(operation, path)
    field = re.search(r"Limits\((\w+)=", cost.message)
    assert (field[1] if field else cost.outcome) == expected, cost.message
    assert cost.mib < MIB
    assert cost.seconds < SECONDS or any(is_quick(measure, operation, path) for _ in range(3))


def is_quick(measure, operation, path):
    """Even CPU time swells while a core is shared, so a slow run is tried beside a yardstick."""
    yardstick = path.with_name("yardstick.pt")
    yardstick.write_bytes(checkpoint(b"N" * 1_000_000))
    slowdown = max(measure("load", yardstick).seconds / YARDSTICK_SECONDS, 1)
    return measure(operation, path).seconds < SECONDS * slowdown


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")
@pytest.mark.parametrize("label", slow_unless(QUICK, COSTLY))
def test_a_small_file_is_loaded_or_refused_cheaply(label, measure, tmp_path):
    make, expected, operation = COSTLY[label]
    path = tmp_path / "hostile.pt"
    assert path.write_bytes(make()) < 1 << 20
    assert_cheap(measure, operation, path, expected)
    path.unlink()


def test_a_doubled_tuple_is_written_by_identity():
    shared = (1,)
    for _ in range(60):
        shared = (shared, shared)
    assert ptfmt.plan(shared).size < 3000
    with pytest.raises(ptfmt.UnsupportedError, match="object") as caught:
        ptfmt.plan([shared, object()])
    assert len(str(caught.value)) < 300


def test_modules_that_share_a_long_list_are_charged_for_it(tmp_path):
    def convert(count):
        shared = [None] * 40_000
        tables = ({"_parameters": {}, "_buffers": {}, "_modules": {}} for _ in range(count))
        modules = [argparse.Namespace(**each, vocabulary=shared) for each in tables]
        limits = ptfmt.Limits(steps=400_000)
        ptfmt.convert(pickle.dumps(modules), tmp_path / "out.pt", limits=limits)

    with pytest.warns(UserWarning, match="foreign objects reduced"):
        convert(10)
    with pytest.raises(ptfmt.LimitError, match="looking over"):
        convert(100)
