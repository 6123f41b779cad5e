"""The legacy stream, the tar format and plain pickles."""

import io
import pickle
import struct
import tarfile

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import ramp, same
from tests.support.cases import VALID_CASES
from tests.support.damage import assert_no_cut_or_flip_escapes
from tests.support.pickles import (
    built,
    call,
    counted,
    dense,
    dumps,
    legacy,
    name,
    new,
    persistent,
    storage_id,
)
from tests.support.saving import saved, torch_saved
from tests.support.streams import CountingFile

SIX = storage_id("7", 6, None)
STORAGES = {"7": ramp(6)}
OLD_TENSOR = built(call("torch.cuda.FloatTensor"), (SIX, 1, (2, 2), (1, 2)))
OLD_VALUES = np.array([[2, 4], [3, 5]], np.float32)
PARAMETER = "torch.nn.parameter.Parameter"

OLD_FORMS = {
    "tensor": (OLD_TENSOR, False, False),
    "variable": (
        built(new("torch.autograd.variable.Variable"), (OLD_TENSOR, None, None, True, False)),
        False,
        True,
    ),
    "parameter of 0.1": (built(new(PARAMETER), (OLD_TENSOR, None, None, True, False)), True, True),
    "parameter of 0.2": (built(call(PARAMETER, OLD_TENSOR), (False, False, None)), True, False),
    "parameter of 0.4": (call(PARAMETER, OLD_TENSOR, True), True, True),
}


@pytest.mark.parametrize("form", OLD_FORMS)
def test_tensors_from_before_0_4(form):
    code, is_parameter, requires_grad = OLD_FORMS[form]
    with ptfmt.open(legacy({"t": code}, STORAGES), weights_only=True) as checkpoint:
        tensor = checkpoint["t"]
        assert same(tensor, OLD_VALUES)
        assert (tensor.is_parameter, tensor.requires_grad) == (is_parameter, requires_grad)


def test_an_old_tensor_with_no_shape_is_empty():
    on_nothing = built(call("torch.LongTensor"), (None, 0, (), ()))
    on_empty = built(call("torch.FloatTensor"), (storage_id("1", 0, None), 0, (), ()))
    rebuilt = call("torch._utils._rebuild_tensor", storage_id("1", 0, None), 0, (), ())
    *found, last = ptfmt.load(legacy([on_nothing, on_empty, rebuilt], {"1": ramp(0)}))
    assert same(last, ramp(0))
    assert [(array.dtype.name, array.shape) for array in found] == [
        ("int64", (0,)),
        ("float32", (0,)),
    ]


def test_storage_views_share_their_root():
    views = [
        dense(storage_id("7", 6, (key, at, 3)), (2,), (1,), 1) for key, at in (("a", 0), ("b", 3))
    ]
    data = legacy([*views, dense(SIX, (6,), (1,))], STORAGES)
    first, second, whole = ptfmt.load(data)
    assert (first.tolist(), second.tolist()) == ([2, 3], [5, 6])
    assert np.shares_memory(second, whole)
    with ptfmt.open(data) as checkpoint:
        assert ptfmt.load(saved(checkpoint.tree))[1].tolist() == [5, 6]


def test_a_module_id_stands_for_its_class():
    kind = persistent(("module", name("net.Net"), "net.py", "raise SystemExit"))
    state = {"_parameters": {"w": OLD_TENSOR}, "_buffers": {}, "_modules": {}}
    with ptfmt.open(legacy(built(new(kind), state), STORAGES)) as checkpoint:
        assert (list(checkpoint), checkpoint.foreign_globals) == (["w"], ["net.Net"])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (legacy(OLD_TENSOR, STORAGES, keys=[]), "not those"),
        (legacy(OLD_TENSOR, STORAGES, keys=["7", "7"]), "not those"),
        (legacy(OLD_TENSOR, STORAGES, keys=["8"]), "not those"),
        (legacy(OLD_TENSOR, {"7": ramp(7)}), "should have 6 elements, but says 7"),
        (legacy(OLD_TENSOR, STORAGES)[:-1], "cut short"),
        (legacy(storage_id("7", 6, ("v", 4, 3)), STORAGES), "does not lie inside"),
        (legacy(storage_id("7", 6, ("v", -1, 3)), STORAGES), "does not lie inside"),
        (legacy(built(call("torch.IntTensor"), (SIX, 0, (1,), (1,))), STORAGES), "another dtype"),
        (legacy(call("torch.FloatTensor"), {}), "never gets its state"),
    ],
)
def test_a_bad_stream_is_refused(data, cause):
    with pytest.raises(ptfmt.CorruptError, match=cause):
        ptfmt.load(data)


def many(count, length):
    tree = {f"t{n}": dense(storage_id(str(n), length, None), (length,), (1,)) for n in range(count)}
    return tree, {str(n): ramp(length) + n for n in reversed(range(count))}


def test_one_damaged_count_leaves_the_rest_readable():
    tree, storages = many(20, 4)
    data = legacy(tree, storages).replace(
        counted(storages["5"]), b"\7" + counted(storages["5"])[1:]
    )
    with pytest.raises(ptfmt.CorruptError, match="'t5'"):
        ptfmt.load(data)
    with ptfmt.open(data) as checkpoint:
        assert same(checkpoint["t6"], storages["6"])


@pytest.mark.parametrize(("count", "size"), [(4, 1 << 18), (2000, 256)])
def test_opening_a_stream_leaves_its_data_unread(count, size):
    tree, storages = many(count, size)
    data = legacy(tree, storages)
    file, pickles = CountingFile(data), len(data) - sum(a.nbytes + 8 for a in storages.values())
    with ptfmt.open(file) as checkpoint:
        assert same(checkpoint["t2"][5:9], storages["2"][5:9])
        assert file.bytes_read < pickles * 9 // 8 + 40_000


@pytest.mark.parametrize("mmap", [False, True])
def test_a_stream_by_path(tmp_path, mmap):
    tree, storages = many(20, 5)
    data = legacy(tree, storages)
    (tmp_path / "old.pt").write_bytes(data)
    loaded = ptfmt.load(tmp_path / "old.pt", mmap=mmap)
    assert all(same(loaded[f"t{key}"], array) for key, array in storages.items())
    with ptfmt.open(tmp_path / "old.pt", shared=True) as checkpoint:
        assert data[checkpoint["t3"].file_offset :].startswith(storages["3"].tobytes())
        assert same(pickle.loads(pickle.dumps(checkpoint["t3"])), storages["3"])


def tar(form=tarfile.PAX_FORMAT, **changes):
    def tensor(key, storage, shape, stride, offset):
        numbers = struct.pack(f"<i4x{2 * len(shape) + 1}q", len(shape), *shape, *stride, offset)
        return dumps((key, storage, name("torch.FloatTensor"))) + numbers

    storage = dumps((10, "cuda:0", name("torch.FloatStorage"))) + counted(ramp(6))
    tensors = [tensor(20, 10, (2, 2), (1, 2), 1), tensor(21, 11, (2,), (1,), 1)]
    members = {
        "pickle": dumps([persistent(key) for key in ("20", "21", "22")]),
        "tensors": dumps(3) + b"".join(tensors) + tensor(22, None, (), (), 0),
        "storages": dumps(1) + storage + dumps([(11, 10, 3, 3)]),
    }
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as archive:
        for path, data in (members | changes).items():
            info = tarfile.TarInfo(path)
            info.size, info.pax_headers = len(data), {"size": str(len(data))}
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_tar(form):
    with ptfmt.open(tar(form)) as checkpoint:
        assert (checkpoint.format, checkpoint["0"].device) == ("tar", "cuda:0")
    whole, on_view, empty = ptfmt.load(tar(form))
    assert same(whole, OLD_VALUES)
    assert (on_view.tolist(), empty.shape) == ([5, 6], (0,))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pickle": dumps(persistent("99"))}, "member 'pickle'.*no storage or tensor has the key"),
        ({"tensors": dumps(1 << 40)}, "member 'tensors'.*claims"),
        ({"storages": dumps(1) + dumps((1, 2))}, "member 'storages'.*three values"),
        ({"storages": dumps(0) + dumps([(1, 2, 3)])}, "views"),
    ],
)
def test_a_bad_tar_is_refused(changes, cause):
    with pytest.raises(ptfmt.CorruptError, match=cause):
        ptfmt.load(tar(**changes))


@pytest.mark.slow
def test_damage_never_escapes():
    assert_no_cut_or_flip_escapes(legacy([form[0] for form in OLD_FORMS.values()], STORAGES))
    assert_no_cut_or_flip_escapes(tar().rstrip(b"\0"))
    assert_no_cut_or_flip_escapes((VALID_CASES / "containers" / "legacy_views.pt").read_bytes())


def inline(data):
    return call("torch.storage._load_from_bytes", data)


def test_a_plain_pickle_holds_each_storage_as_a_stream():
    with ptfmt.open(dumps({"t": dense(inline(legacy(SIX, STORAGES)), (2, 2), (1, 2), 1)})) as ck:
        assert (ck.format, ck.foreign_globals, ck["t"].file_offset) == ("pickle", [], None)
        assert same(ck["t"], OLD_VALUES)


def test_before_0_4_it_held_a_list():
    listed = call("torch.FloatStorage", ramp(6).tolist())
    assert same(ptfmt.load(dumps(dense(listed, (2, 2), (1, 2), 1))), OLD_VALUES)
    with pytest.raises(ptfmt.CorruptError, match="cannot hold"):
        ptfmt.load(dumps(call("torch.ByteStorage", [256])))


def test_an_inline_storage_is_no_side_door():
    with pytest.raises(ptfmt.UnsupportedError, match=r"os\.getcwd"):
        ptfmt.load(dumps(inline(legacy(call("os.getcwd"), {}))), weights_only=True)
    with pytest.raises(ptfmt.CorruptError, match="should hold a storage"):
        ptfmt.load(dumps(inline(legacy(call("os.getcwd"), {}))))
    data = legacy(SIX, STORAGES)
    for _ in range(6):
        data = dumps(inline(data))
    with pytest.raises(ptfmt.LimitError, match="nested_files"):
        ptfmt.load(data)


def test_a_second_pickle_is_not_dropped_in_silence():
    with pytest.raises(ptfmt.UnsupportedError, match="bytes follow"):
        ptfmt.load(pickle.dumps([1]) + pickle.dumps([2]))


@pytest.mark.torch
@pytest.mark.parametrize("protocol", range(6))
def test_what_torch_writes_in_every_protocol(torch, protocol):
    base = torch.arange(12.0).reshape(3, 4)
    tree = {"view": base[1:].t(), "base": torch.nn.Parameter(base), "mask": base > 4}
    stream = torch_saved(
        torch, tree, _use_new_zipfile_serialization=False, pickle_protocol=protocol
    )
    for data in (stream, pickle.dumps(tree, protocol)):
        loaded = ptfmt.load(data)
        assert all(same(loaded[key], value.detach().numpy()) for key, value in tree.items())


@pytest.mark.torch
@pytest.mark.parametrize("form", ["tensor", "parameter of 0.1", "parameter of 0.2"])
def test_torch_reads_the_old_forms_alike(torch, form):
    code, _, requires_grad = OLD_FORMS[form]
    data = legacy(code, STORAGES).replace(b"torch.cuda\n", b"torch\n")
    theirs = torch.load(io.BytesIO(data), weights_only=False)
    assert same(theirs.detach().numpy(), OLD_VALUES)
    assert theirs.requires_grad == requires_grad
