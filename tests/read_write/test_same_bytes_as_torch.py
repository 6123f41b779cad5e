"""`save` against a live `torch.save`, whole file against whole file."""

import hashlib
import io
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from tests.support.arrays import random_array
from tests.support.saving import saved, to_torch, torch_saved
from tests.support.strategies import FULL_MEMO, arrays, structures

pytestmark = pytest.mark.torch


@given(structures, st.booleans())
def test_any_structure(torch, obj, late):
    obj = [FULL_MEMO, obj] if late else obj
    expected = torch_saved(torch, to_torch(torch, obj))
    assert saved(obj) == expected
    assert saved(ptfmt.open(expected).tree) == expected


@given(st.lists(arrays(), min_size=3, max_size=12))
def test_runs_of_tensors(torch, members):
    obj = [FULL_MEMO, {f"w{n}": array.copy("K") for n, array in enumerate(members * 3)}]
    expected = torch_saved(torch, to_torch(torch, obj))
    assert saved(obj) == expected
    assert saved(ptfmt.open(expected).tree) == expected


@pytest.mark.parametrize("owned", [True, False])
def test_long_state_dicts(torch, owned):
    """Batches of 1000 arrays are written in one step, and must leave the memo right."""
    arrays = [random_array((n % 3, n % 5)[: n % 4], "float32", n) for n in range(4100)]
    arrays = arrays if owned else [array[...] for array in arrays]
    state = {f"é{n}": array for n, array in enumerate(arrays)}
    state["é3500"] = arrays[1500]
    obj = [state, list(state)[1700], arrays[2999], arrays[4099]]
    assert saved(obj) == torch_saved(torch, to_torch(torch, obj))


@pytest.mark.parametrize("pair", [(5, 1500), (1400, 1500), (1500, 2500)])
def test_ties_in_long_state_dicts(torch, pair):
    arrays = [np.full(2, n) for n in range(3000)]
    tensors = list(map(torch.from_numpy, arrays))
    arrays[pair[1]], tensors[pair[1]] = arrays[pair[0]][:], tensors[pair[0]].detach()
    names = [f"w{n}" for n in range(3000)]
    expected = torch_saved(torch, dict(zip(names, tensors, strict=True)))
    assert saved(dict(zip(names, arrays, strict=True))) == expected


@pytest.mark.parametrize("count", [0, 1, 2, 999, 1000, 1001, 2000, 2001])
def test_batch_edges(torch, count):
    table = dict.fromkeys(range(count))
    obj = [list(range(count)), table, OrderedDict(table), set(range(count))]
    assert saved(obj) == torch_saved(torch, obj)


@pytest.mark.parametrize("bits", [7, 8, 15, 16, 31, 32, 63, 64, 2031, 2038])
def test_integer_edges(torch, bits):
    obj = [sign * 2**bits + step for sign in (1, -1) for step in (-1, 0, 1)]
    assert saved(obj) == torch_saved(torch, obj)


def test_cycles(torch):
    outer = {"items": []}
    outer["items"] += [outer, (outer["items"],)]
    assert saved(outer) == torch_saved(torch, outer)


@pytest.mark.parametrize("name", ["m.v1.2.pt", "pl.pth.tar", "noext", ".a.pt", "a.", "é.pt"])
def test_top_folder_follows_the_path(torch, tmp_path, name):
    array = np.arange(5.0)
    torch.save(torch.from_numpy(array), tmp_path / name)
    expected = (tmp_path / name).read_bytes()
    ptfmt.save(array, tmp_path / name)
    assert (tmp_path / name).read_bytes() == expected


@pytest.mark.parametrize("size", [7, 8, 9, 200_000, 9_000_000])
def test_payload_that_looks_like_a_descriptor(torch, tmp_path, size):
    array = random_array((size,), "uint8")
    array[:4] = list(b"PK\x07\x08")
    obj = [np.ones(3), array]
    ptfmt.save(obj, tmp_path / "archive.pt")
    expected = torch_saved(torch, to_torch(torch, obj))
    assert saved(obj) == (tmp_path / "archive.pt").read_bytes() == expected


def test_more_than_65535_records(torch):
    obj = [np.full(1, n % 251, np.uint8) for n in range(65_600)]
    expected = torch_saved(torch, to_torch(torch, obj))
    assert saved(obj) == expected
    assert [int(array[0]) for array in ptfmt.load(expected)] == [n % 251 for n in range(65_600)]


class Digest:
    """Takes a file of any size, and keeps a hash of all but its runs of zeros."""

    def __init__(self):
        self.size, self.hash = 0, hashlib.sha256()

    def write(self, data):
        octets = np.frombuffer(data, np.uint8)
        for start in range(0, len(octets), 1 << 24):
            piece = octets[start : start + (1 << 24)]
            if piece.max():
                places = np.flatnonzero(piece)
                self.hash.update(((places + self.size + start) * 256 + piece[places]).tobytes())
        self.size += len(octets)
        return len(octets)

    def flush(self):
        pass


def test_past_4_gib(torch):
    big = np.zeros(2**32 + 7, np.uint8)  # untouched pages take no memory
    big[[0, 2**31, -1]] = 1, 2, 3
    obj = {"big": big, "after": np.arange(3), "empty": np.zeros(0)}
    ours, theirs = Digest(), Digest()
    ptfmt.save(obj, ours)
    torch.save(to_torch(torch, obj), theirs)
    assert (ours.size, ours.hash.digest()) == (theirs.size, theirs.hash.digest())


def test_reading_past_4_gib(torch, tmp_path):
    path = tmp_path / "big.pt"
    obj = {"big": torch.empty(2**32 + 7, dtype=torch.uint8), "after": torch.empty(3)}
    with torch.serialization.skip_data():
        torch.save(obj, path)
    offset = torch.load(path, map_location="meta")["after"].untyped_storage()._checkpoint_offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(np.float32([1, 2, 3]).tobytes())
    with ptfmt.open(path, assume_complete=True) as ck:
        assert ck["big"].shape == (2**32 + 7,)
        assert ck["big"][-2:].tolist() == [0, 0]
        assert ck["after"].file_offset == offset
        assert ck["after"].numpy().tolist() == [1, 2, 3]


def test_departures_load_in_torch(torch):
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    views = [grid[:, ::2], grid[::-1], np.broadcast_to(grid[0], (3, 6)), grid.astype(">f4").T]
    obj = {"views": views, "empty": b"", "scalars": [np.float32(1.5), np.int8(3), np.True_]}
    loaded = torch.load(io.BytesIO(saved(obj)), weights_only=True)
    for view, tensor in zip(views, loaded["views"], strict=True):
        assert tensor.is_contiguous()
        assert tensor.untyped_storage().nbytes() == view.nbytes
        assert tensor.tolist() == view.tolist()
    assert loaded["empty"] == b""
    assert [(type(n), n) for n in loaded["scalars"]] == [(float, 1.5), (int, 3), (bool, True)]


def test_tied_weights_stay_tied(torch):
    model = torch.nn.Sequential(*[torch.nn.Linear(3, 3) for _ in range(40)])
    model[39].weight = model[0].weight
    model[38].weight = model[37].weight
    again = torch.load(io.BytesIO(saved(ptfmt.load(torch_saved(torch, model.state_dict())))))
    assert again["39.weight"].data_ptr() == again["0.weight"].data_ptr()
    assert again["38.weight"].data_ptr() == again["37.weight"].data_ptr()
    assert len({tensor.data_ptr() for tensor in again.values()}) == 78
    assert again._metadata == model.state_dict()._metadata
