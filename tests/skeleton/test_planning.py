"""`save(skip_data=True)`, `empty` and `plan`."""

import io
import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings

import ptfmt
from tests.support.cases import VALID_CASES
from tests.support.marks import sparse_files, threads
from tests.support.saving import saved, to_torch
from tests.support.skeletons import BLANK, DATA, B, W
from tests.support.strategies import structures

TIB = 1 << 40


def torch_skeleton(torch, obj, **options):
    file = io.BytesIO()
    with torch.serialization.skip_data(**options):
        torch.save(obj, file)
    return file.getvalue()


class WriteOnly:
    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += data


@pytest.mark.parametrize("kind", ["arrays", "empty", "lazy"])
def test_skip_data_gives_the_file_that_torch_wrote(kind):
    obj = {"w": np.ones((2, 3), np.float32), "b": np.ones(2, np.int64)}
    if kind == "empty":
        obj = {name: ptfmt.empty(array.shape, array.dtype) for name, array in obj.items()}
    with ptfmt.open(saved(obj, skip_data=False) if kind == "lazy" else saved(None)) as ck:
        written = saved(ck.tree if kind == "lazy" else obj, skip_data=True)
    assert written == (VALID_CASES / "skeleton" / "unfilled.pt").read_bytes()


@pytest.mark.torch
@settings(max_examples=40)
@given(structures)
def test_skip_data_equals_torchs(torch, obj):
    assert saved(obj, skip_data=True) == torch_skeleton(torch, to_torch(torch, obj))


def test_cloning_reads_no_data(tmp_path):
    ptfmt.save(DATA, tmp_path / "model.pt")
    with ptfmt.open(tmp_path / "model.pt") as ck:
        tree = ck.tree
    assert saved(tree, skip_data=True) == saved(DATA, skip_data=True)  # the source is closed


@sparse_files
def test_holes_take_no_disk(tmp_path):
    blank = {str(n): ptfmt.empty(TIB // 16, "uint8") for n in range(16)}
    layout = ptfmt.save(blank, tmp_path / "big.pt", skip_data=True)
    status = os.stat(tmp_path / "big.pt")
    assert status.st_size == layout.size > TIB
    assert status.st_blocks * 512 < 1 << 20


def test_a_sink_that_cannot_seek_gets_zeros():
    blank, sink = {"w": ptfmt.empty(100_000, "float32")}, WriteOnly()
    ptfmt.save(blank, sink, skip_data=True)
    assert sink.data == saved(blank, skip_data=True)


@threads
def test_threads_do_not_affect_each_other():
    expected = [saved(DATA), saved(DATA, skip_data=True)] * 20
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda skip: saved(DATA, skip_data=skip), [False, True] * 20)] == expected


def test_a_plain_save_refuses_reserved_space():
    with pytest.raises(ptfmt.NoDataError, match=r"obj\['w'\].*reserved"):
        saved(BLANK)


@pytest.mark.torch
def test_empty_keeps_what_a_fake_tensor_loses(torch):
    weight = ptfmt.empty(
        (2, 3), "bfloat16", device="cuda:1", parameter=True, requires_grad=True, attrs={"tp": 1}
    )
    tags = []
    loaded = torch.load(
        io.BytesIO(saved({"a": weight, "b": weight}, skip_data=True)),
        lambda storage, tag: tags.append(tag) or storage,
        weights_only=True,
    )
    assert loaded["a"] is loaded["b"] and set(tags) == {"cuda:1"}
    assert type(loaded["a"]) is torch.nn.Parameter and loaded["a"].tp == 1
    assert loaded["a"].requires_grad and loaded["a"].dtype == torch.bfloat16


@pytest.mark.torch
@pytest.mark.parametrize("alignment", [1, 7, 64, 4096, 65536])
@sparse_files
def test_offsets_are_torchs(torch, tmp_path, alignment):
    from torch.utils.serialization import config

    blank = {"huge": ptfmt.empty(5 << 30, "uint8"), **BLANK}  # the rest lies past 4 GiB
    layout = ptfmt.plan(blank, name="model", alignment=alignment)
    ptfmt.save(blank, tmp_path / "model.pt", skip_data=True, alignment=alignment)
    meta = torch.load(tmp_path / "model.pt", "meta", weights_only=True)
    assert layout.size == (tmp_path / "model.pt").stat().st_size
    for name in ("huge", "w", "b"):
        assert layout.tensors[name].offset == meta[name].untyped_storage()._checkpoint_offset
    with config.patch({"save.storage_alignment": alignment}):
        expected = torch_skeleton(torch, to_torch(torch, DATA))
    assert saved(BLANK, skip_data=True, alignment=alignment) == expected


@pytest.mark.parametrize("alignment", [0, -64, 65537, 1 << 21, 64.0, True, "64", None])
def test_other_alignments_are_refused(alignment):
    with pytest.raises(ptfmt.UnsupportedError, match="from 1 to 65536"):
        ptfmt.plan(BLANK, alignment=alignment)


def test_the_json_is_enough_to_fill_from(tmp_path):
    base = ptfmt.empty((4, 6), "float32")
    turned = ptfmt.Tensor.from_storage(base.storage, "float32", (3, 4), (1, 6), 2)
    blank, path = {"turned": turned, "b": ptfmt.empty(5, "int64")}, tmp_path / "model.pt"
    layout = json.loads(ptfmt.plan(blank, name="model", alignment=4096).to_json())
    ptfmt.save(blank, path, skip_data=True, alignment=4096)
    assert (layout["format"], layout["version"]) == ("ptfmt-layout", 1)
    assert layout["size"] == path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        listed = [(i.filename, i.header_offset, i.file_size) for i in archive.infolist()]
    records = layout["records"]
    assert listed == [(f"model/{r['name']}", r["header_offset"], r["nbytes"]) for r in records]
    assert all(record["offset"] % 4096 == 0 for record in records)

    data = {"turned": W[:3, :4], "b": B}
    with open(path, "r+b") as file:
        for name, place in layout["tensors"].items():
            for index in np.ndindex(*place["shape"]):
                file.seek(place["offset"] + place["itemsize"] * int(np.dot(index, place["stride"])))
                file.write(data[name][index].tobytes())
    ptfmt.finalize(path, assume_filled=True)
    for name, array in ptfmt.load(path).items():
        assert np.array_equal(array, data[name])


@pytest.mark.parametrize("case", ["conj", "neg"])
def test_the_layout_says_when_stored_values_differ_in_sign(case):
    with ptfmt.open(VALID_CASES / "views" / f"{case}.pt") as ck:
        (place,) = json.loads(ptfmt.plan(ck.tree).to_json())["tensors"].values()
    assert (place["conj"], place["neg"]) == (case == "conj", case == "neg")


def test_the_layout_lists_bare_storages():
    layout = ptfmt.plan({"raw": ptfmt.Storage.empty(12)})
    assert [(r.name, r.nbytes) for r in layout.records if r.name == "data/0"] == [("data/0", 12)]
