"""Nothing that a file names is imported or called, by any way in, nor written out again unasked."""

import copyreg
import gzip
import io
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import ptfmt
from tests.support.archives import tarred, untarred, unzipped, zipped
from tests.support.cases import CASES, ROOT
from tests.support.opcodes import (
    CANARY,
    LOAD_FROM_BYTES,
    call,
    checkpoint,
    dense,
    legacy,
    name,
    tuple_of,
    value,
    whole,
)
from tests.support.samples import DISTRIBUTED, SAMPLES, TAR, index_of, npy

SING = f"{CANARY}.sing"
CALL = call(SING, "tweet")

NAMINGS = {
    "global": name(SING),
    "reduce": CALL,
    "stack_global": value(CANARY) + value("sing") + b"\x93)R",
    "inst": b"(K\1i" + name(SING)[1:],
    "obj": b"(" + name(SING) + b"K\1o",
    "newobj": name(f"{CANARY}.Bird") + b")\x81",
    "newobj_ex": name(f"{CANARY}.Bird") + b")" + value({"a": 1}) + b"\x92",
    "build": call(f"{CANARY}.Bird") + value({"a": 1}) + b"b",
    "dotted": value("collections") + value(f"OrderedDict.{SING}") + b"\x93)R",
    "getattr": call("builtins.getattr", name(f"{CANARY}.Bird"), "sing") + b")R",
    "import": call("builtins.__import__", CANARY),
    "reconstructor": call("copyreg._reconstructor", name(SING), name("builtins.object"), None),
    "from_type_function": call(
        "torch._tensor._rebuild_from_type_v2", name(SING), name("torch.Tensor"), (), None
    ),
    "from_type_class": call(
        "torch._tensor._rebuild_from_type_v2",
        name("torch._utils._rebuild_meta_tensor_no_storage"),
        name(f"{CANARY}.Bird"),
        tuple_of(name("torch.int8"), (), (), False),
        None,
    ),
}


def replaced(file, suffix, data):
    records = unzipped(file)
    assert any(path.endswith(suffix) for path in records)
    return zipped({path: data if path.endswith(suffix) else old for path, old in records.items()})


def _as_object_array(body):
    return npy(np.array(None))[:128] + whole(body)


def _as_distributed_value(body):
    inner = checkpoint(body)
    metadata = DISTRIBUTED[".metadata"]
    thing = call("torch.distributed.checkpoint.metadata.Metadata")
    index = thing + value({"fqn": "v"}) + b"b"
    place = thing + value({"relative_path": "v", "offset": 0, "length": len(inner)}) + b"b"
    tables = value("state_dict_metadata") + b"}" + value("v") + thing + b"s"
    tables += value("storage_data") + b"}" + index + place + b"s"
    return zipped({".metadata": metadata[:-3] + tables + b"ub.", "v": inner})


DOORS = {
    "zip": checkpoint,
    "legacy": legacy,
    "pickle": whole,
    "gzip": lambda body: gzip.compress(legacy(body)),
    "outer_zip": lambda body: zipped({"inner.pt": checkpoint(body)}),
    "tar": lambda body: tarred({**untarred(TAR), "pickle": whole(body)}),
    "torchscript": lambda body: replaced(
        SAMPLES["torchscript"], "constants.pkl", whole(tuple_of(body))
    ),
    "pt2": lambda body: replaced(SAMPLES["pt2"], "sample_inputs/model.pt", checkpoint(body)),
    "distributed": _as_distributed_value,
    "sharded": lambda body: zipped(
        {"a.index.json": index_of(**{"0": "a.bin"}), "a.bin": checkpoint(tuple_of(dense(), body))}
    ),
    "npz": lambda body: zipped({"a.npy": _as_object_array(body)}),
}

_PROGRAM = next(d for n, d in unzipped(SAMPLES["pt2"]).items() if n.endswith("models/model.json"))
_EXPRESSION = _PROGRAM.replace(b"Symbol(", f"__import__('{CANARY}').sing(".encode())
_HEADER = f"{{'descr': __import__('{CANARY}'), 'fortran_order': False, 'shape': ()}}".encode()

SIDE_DOORS = {
    "load_from_bytes": checkpoint(call(LOAD_FROM_BYTES, value(legacy(CALL)))),
    "legacy_header": legacy(b"N").replace(value({"little_endian": True}), CALL),
    "legacy_keys": legacy(b"N")[:-4] + whole(CALL),
    "tar_storages": tarred({**untarred(TAR), "storages": whole(CALL)}),
    "distributed_metadata": zipped({**DISTRIBUTED, ".metadata": whole(CALL)}),
    "storage_class": checkpoint(tuple_of("storage", name(SING), "0", "cpu", 6) + b"Q"),
    "codec": checkpoint(call("_codecs.encode", "x", CANARY)),
    "npy_header": zipped({"a.npy": npy(np.ones(1))[:10] + _HEADER.ljust(126)}),
    "pt2_expression": replaced(SAMPLES["pt2"], "models/model.json", _EXPRESSION),
}

WATCHED_READS = """
import importlib, io, json, pkgutil, sys, warnings
import ptfmt

# What ptfmt itself may import comes first, so that any import seen later is a file's doing.
for module in pkgutil.walk_packages(ptfmt.__path__, "ptfmt."):
    if module.name.split(".")[1] not in ("cli", "conformance", "__main__"):
        importlib.import_module(module.name)
for module in sys.argv[1].split():
    try:
        importlib.import_module(module)
    except ImportError:
        pass
own = set(sys.argv[1].split())

seen = []
RUNS = ("exec", "compile", "pickle.", "marshal.", "subprocess.", "socket.", "ctypes.", "os.system",
        "os.exec", "os.fork", "os.spawn", "os.posix_spawn", "function.__new__", "code.__new__")

def watch(event, args):
    if event.startswith(RUNS) or (event == "import" and args[0] not in own):
        seen.append([path, event, repr(args[0])[:80]])

def resave(path):
    with ptfmt.open(path) as opened:
        ptfmt.plan(opened.tree, allow_globals=opened.foreign_globals)

warnings.simplefilter("ignore")
paths, loaded = sys.stdin.read().splitlines(), 0
sys.addaudithook(watch)
for path in paths:
    if path == "control":
        import pickle
        pickle.loads(bytes.fromhex(sys.argv[2]))
        continue
    for read in (resave, ptfmt.verify, ptfmt.load):
        try:
            read(path)
            loaded += read is ptfmt.load
        except ptfmt.Error:
            pass
print(json.dumps([loaded, seen]))
"""
OWN_IMPORTS = (
    "bz2 lzma zlib zlib_ng zlib_ng.zlib_ng ml_dtypes mmap resource fcntl tempfile inflate64 "
    "heapq numpy.ma encodings.unicode_escape encodings.raw_unicode_escape encodings.utf_16_le "
    "encodings.utf_8_sig"
)


def watched(paths, folder):
    """How many of the files loaded, and the audit events that no reader should cause."""
    (folder / f"{CANARY}.py").write_text("def sing(*args): pass\nclass Bird: pass\n")
    result = subprocess.run(
        [sys.executable, "-c", WATCHED_READS, OWN_IMPORTS, whole(CALL).hex()],
        input="\n".join(map(str, paths)),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, folder)))},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(result.stdout)


@pytest.mark.slow
def test_no_hostile_file_or_case_causes_an_import_a_process_or_a_socket(tmp_path):
    files = {f"{a}-{b}": wrap(body) for a, wrap in DOORS.items() for b, body in NAMINGS.items()}
    for label, file in {**files, **SIDE_DOORS, **SAMPLES}.items():
        (tmp_path / f"{label}.pt").write_bytes(file)
    cases = [*CASES.glob("invalid/*/*.pt"), *CASES.glob("valid/objects/*.pt")]
    paths = [*tmp_path.iterdir(), *cases, "control"]
    loaded, seen = watched(paths, tmp_path)
    assert loaded > len(files)
    assert [event for event in seen if event[0] != "control"] == []
    assert ["control", "import", repr(CANARY)] in seen  # the standard unpickler is caught


@pytest.mark.corpus
def test_nor_does_the_corpus(corpus, tmp_path):
    public = json.loads((corpus / "public" / "expected.json").read_text())
    releases = (corpus / "releases").glob("*/*")
    loaded, seen = watched([*(corpus / "public" / n for n in public), *releases], tmp_path)
    assert loaded > len(public)
    assert seen == []


@pytest.mark.filterwarnings("ignore:.*does not list")
@pytest.mark.parametrize("door", DOORS)
def test_a_foreign_name_is_listed_or_refused_in_every_format(door):
    for naming, body in NAMINGS.items():
        if (door, naming) == ("sharded", "from_type_class"):
            continue  # That makes a second tensor, which the index does not list.
        file = DOORS[door](body)
        with ptfmt.open(file) as opened:
            foreign = " ".join(opened.foreign_globals)
        assert CANARY in foreign or (naming == "import" and "__import__" in foreign)
        with pytest.raises(ptfmt.UnsupportedError, match="weights_only"):
            ptfmt.load(file, weights_only=True)


@pytest.mark.parametrize("door", sorted(SIDE_DOORS.keys() - {"legacy_header", "pt2_expression"}))
def test_a_side_door_gives_an_error(door):
    with pytest.raises(ptfmt.Error):
        ptfmt.load(SIDE_DOORS[door])


def test_an_extension_code_is_refused_even_if_the_process_knows_it():
    copyreg.add_extension("collections", "OrderedDict", 0xF1)
    try:
        assert pickle.loads(b"\x82\xf1)R.") == {}
        with pytest.raises(ptfmt.UnsupportedError, match="extension"):
            ptfmt.load(checkpoint(b"\x82\xf1)R"))
    finally:
        copyreg.remove_extension("collections", "OrderedDict", 0xF1)


def numpy_dtype(code, *state):
    return call("numpy.dtype", code, False, True) + tuple_of(3, *state) + b"b"


def numpy_array(dtype, shape, data):
    blank = call("numpy.core.multiarray._reconstruct", name("numpy.ndarray"), (0,), value(b"b"))
    return blank + tuple_of(1, shape, dtype, False, value(data)) + b"b"


_POINTERS = numpy_dtype("O8", "|", None, None, None, -1, -1, 0)  # its flags deny that it has any


@pytest.mark.parametrize(
    "dtype",
    [
        _POINTERS,
        numpy_dtype("V8", "|", tuple_of(_POINTERS, (1,)), None, None, 8, 8, 0),
        numpy_dtype(
            "V8", "|", None, ("a",), b"}" + value("a") + tuple_of(_POINTERS, 0) + b"s", 8, 1, 0
        ),
        numpy_dtype("T", "|", None, None, None, 16, 8, 0),
    ],
)
def test_bytes_never_become_pointers(dtype):
    assert type(ptfmt.load(checkpoint(numpy_array(dtype, (1,), b"A" * 8)))) is ptfmt.Opaque


def test_a_dtypes_flags_and_size_do_not_come_from_the_file():
    dtype = numpy_dtype("i8", "<", None, None, None, 4000, 1, 63)
    array = ptfmt.load(checkpoint(numpy_array(dtype, (1,), b"\5" + bytes(7))))
    assert (array.tolist(), array.itemsize, array.dtype.flags) == ([5], 8, 0)
    for length in (7, 9):
        with pytest.raises(ptfmt.CorruptError, match=f"comes with {length} bytes"):
            ptfmt.load(checkpoint(numpy_array(dtype, (1,), bytes(length))))


@pytest.mark.parametrize("naming", NAMINGS)
def test_what_was_loaded_is_not_written_out_unasked(naming):
    tree, target = ptfmt.open(checkpoint(NAMINGS[naming])).tree, io.BytesIO()
    with pytest.raises(ptfmt.UnsupportedError, match=r"obj\['a'\]\[0\]"):
        ptfmt.save({"a": [tree]}, target)
    with pytest.raises(ptfmt.UnsupportedError):
        ptfmt.save(tree, target, allow_globals=["argparse.Namespace"])
    assert target.getvalue() == b""


def test_an_allowed_object_does_not_carry_another_through():
    tree = ptfmt.load(checkpoint(call("argparse.Namespace") + b"}K\0" + CALL + b"sb"))
    with pytest.raises(ptfmt.UnsupportedError, match=CANARY):
        ptfmt.save(tree, io.BytesIO(), allow_globals=["argparse.Namespace"])


def test_a_name_cannot_smuggle_opcodes_into_a_saved_file():
    opened = ptfmt.open(checkpoint(value(CANARY) + value("sing\n)R0cx\ny") + b"\x93"))
    with opened, pytest.raises(ptfmt.UnsupportedError):
        ptfmt.save(opened.tree, io.BytesIO(), allow_globals=opened.foreign_globals)


@pytest.mark.parametrize("base", [object, dict, list, int, str])
def test_saving_never_asks_an_object_how_to_pickle_it(base):
    class Eager(base):
        def __reduce_ex__(self, protocol=None):
            raise AssertionError("it was asked")

        __reduce__ = __getstate__ = __reduce_ex__

    with pytest.raises(ptfmt.UnsupportedError, match="Eager"):
        ptfmt.save([Eager()], io.BytesIO())
