"""Bytes that no saved tensor shows stay out of the file, and views that share still do."""

import io
import itertools
import random
import zipfile

import numpy as np
import pytest

import ptfmt
from tests.support.memory import traced
from tests.support.saving import saved, torch_loaded, torch_saved

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]


def stored(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return [archive.read(name) for name in archive.namelist() if "/data/" in name]


def stored_numbers(data):
    return sorted(np.frombuffer(b"".join(stored(data)), np.int32).tolist())


def check_exact(torch, views, data, once=True):
    """Each element of the views' base is its own number, so values say who shares what."""
    loaded = torch.load(io.BytesIO(data), weights_only=True)
    assert all(torch.equal(new, old) for new, old in zip(loaded, views, strict=True))
    # If each is stored once, two views that show it share it.
    numbers = stored_numbers(data) if once else sorted(set(stored_numbers(data)))
    assert numbers == sorted({n for view in views for n in view.flatten().tolist()})


def grid(torch, *shape):
    return torch.arange(np.prod(shape), dtype=torch.int32).reshape(shape)


VIEWS = {
    "a row": lambda x: [x[2]],
    "a column": lambda x: [x[:, 2]],
    "a scalar": lambda x: [x[1, 1]],
    "nothing": lambda x: [x[:0], x[3:3, 2:]],
    "rows far apart": lambda x: [x[0], x[5], x[:0]],
    "rows that overlap": lambda x: [x[1:3], x[2:5]],
    "a block and its transpose": lambda x: [x[1:4, 2:5], x[1:4, 2:5].t()],
    "a block and a row of it": lambda x: [x[1:4, 2:5], x[2, 2:5], x[1:4:2, 3]],
    "columns that overlap": lambda x: [x[:, 1:4], x[:, 3:6]],
    "columns that do not": lambda x: [x[:, :2], x[:, 2:4], x[:, 6]],
    "one column twice": lambda x: [x[:, 0], x[:, 0], x[:, 0].expand(9, 6)],
    "repeats as many as the gaps": lambda x: [x[:, ::2], x[:, ::2].unsqueeze(0), x[:, 0::4]],
    "windows": lambda x: [x[1].unfold(0, 3, 1)],
    "windows with gaps": lambda x: [x[:, 1].unfold(0, 3, 1), x[:, 4:6].unfold(0, 4, 2)],
    "a diagonal": lambda x: [x.diagonal(), x.diagonal(1), x.diagonal()[2:]],
    "interleaved rows": lambda x: [x[1:3, ::2], x[1:3, 1::2], x[1, :3]],
}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("case", VIEWS)
def test_only_what_is_shown_is_stored(torch, case, lazy):
    views = VIEWS[case](grid(torch, 6, 8))
    torchs = torch_saved(torch, views)
    with ptfmt.open(torchs) as checkpoint:
        obj = checkpoint.tree if lazy else views
        check_exact(torch, views, saved(obj))
        assert saved(obj, whole_storages=True) == torchs


def test_random_views_are_exact_or_refused(torch):
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        base = grid(torch, 64)
        views = []
        for _ in range(rng.randint(1, 3)):
            shape = [rng.randint(1, 3) for _ in range(rng.randint(0, 3))]
            stride = [rng.choice([0, 1, 1, 2, 3, 4, 8]) for _ in shape]
            views.append(base.as_strided(shape, stride, rng.randint(0, 12)))
        try:
            data = saved(views)
        except ptfmt.UnsupportedError as error:
            assert "whole_storages=True" in str(error)
            shown = [n for view in views for n in set(view.flatten().tolist())]
            assert len(set(shown)) < len(shown)  # Views that share nothing are never refused.
            refused += 1
            continue
        check_exact(torch, views, data, once=not any(map(overlaps_itself, views)))
    assert 0 < refused < 500


def overlaps_itself(view):
    shown = view[tuple(slice(None) if step else 0 for step in view.stride())]
    return len(shown.unique()) < shown.numel()


@pytest.mark.parametrize("size", [14, 18, 300])  # At 18, they hold as many as their storage.
def test_dilated_windows_are_copied_out(torch, size):
    windows = grid(torch, size).unfold(0, 7, 2)[:, ::3]
    views = [windows, windows[:]]
    data = saved(views)
    check_exact(torch, views, data, once=False)
    first, second = torch.load(io.BytesIO(data))
    assert first.data_ptr() == second.data_ptr()
    repeated = windows.expand(1000, -1, -1)
    assert stored(saved(repeated)) == stored(data)
    assert torch.equal(torch_loaded(torch, repeated), repeated)


def test_random_boxes_that_cover_a_storage_keep_torchs_bytes(torch):
    rng = random.Random(0)
    for _ in range(100):
        base = grid(torch, 4, 5, 6)
        cuts = [rng.randint(1, 3) for _ in range(3)]
        halves = [
            rng.choice([(np.s_[:cut], np.s_[cut - rng.randint(0, 1) :]), (np.s_[::2], np.s_[1::2])])
            for cut in cuts
        ]
        views = [base[index] for index in itertools.product(*halves)]
        assert saved(views) == torch_saved(torch, views)


def test_a_row_and_a_column_cannot_stay_shared(torch, tmp_path):
    x = grid(torch, 4, 4)
    with pytest.raises(ptfmt.UnsupportedError, match=r"'row'.*share.*whole_storages=True"):
        ptfmt.save({"w": torch.ones(1), "row": x[0], "column": x[:, 0]}, tmp_path / "m.pt")
    assert not list(tmp_path.iterdir())
    for whole in (x, x.untyped_storage(), x[1:, 1:]):
        views = [x[0], x[:, 0], x.storage() if whole is x.untyped_storage() else whole]
        assert saved(views) == torch_saved(torch, views)


def test_large_interleaved_views_are_planned_in_little_memory(torch):
    fused = torch.empty(2**12, 2**14, dtype=torch.int8)
    with traced() as memory:
        both = ptfmt.plan([fused[:, ::2], fused[:, 1::2]])
        two = ptfmt.plan([fused[:, ::4], fused[:, 1::4]])
    assert memory.peak < 2**22
    assert (both.size // 2**20, two.size // 2**20) == (64, 32)


def test_views_that_cross_too_finely_are_refused_quickly(torch):
    maze = torch.zeros(2**20).as_strided((2**14, 2**14), (3, 5))
    with pytest.raises(ptfmt.UnsupportedError, match="whole_storages=True"):
        ptfmt.plan(maze)


def test_what_a_tensor_is_besides_its_values_is_kept(torch):
    base = torch.arange(20.0)
    weight = torch.nn.Parameter(base[:4])
    weight.note = base[8:10]
    signed = torch.complex(base, base)[3:5].conj()
    loaded = torch_loaded(torch, {"w": weight, "again": weight, weight: 1, "z": signed})
    assert loaded["w"] is loaded["again"] and loaded[loaded["w"]] == 1
    assert type(loaded["w"]) is torch.nn.Parameter and loaded["w"].note.tolist() == [8, 9]
    assert loaded["z"].is_conj() and torch.equal(loaded["z"], signed)
    sizes = [t.untyped_storage().nbytes() for t in (loaded["w"], loaded["w"].note, loaded["z"])]
    assert sizes == [16, 8, 16]


def test_a_device_tag_is_kept(torch):
    whole = ptfmt.tensor(np.arange(8, dtype=np.int32), device="cuda:1")
    data = saved(ptfmt.Tensor.from_storage(whole.storage, "int32", 2, 3))
    assert ptfmt.open(data).tree.device == "cuda:1" and stored_numbers(data) == [0, 3]


def test_an_array_shows_the_storage_that_wraps_it(torch):
    array = np.arange(8, dtype=np.int32)
    part = ptfmt.Tensor.from_storage(ptfmt.tensor(array).storage, "int32", 2)
    whole, first = torch_loaded(torch, [array, part])
    assert whole.data_ptr() == first.data_ptr()


def test_narrow_elements_beside_wide_ones(torch):
    octets = torch.arange(16, dtype=torch.uint8)
    wide = octets[4:8].view(torch.uint16)
    narrow, loaded = torch_loaded(torch, [octets[2:6], wide])
    assert narrow.untyped_storage().tolist() == [2, 3, 4, 5, 6, 7] and torch.equal(loaded, wide)
    with pytest.raises(ptfmt.UnsupportedError, match="whole_storages=True"):
        saved([octets[3:6], wide])


def test_the_parts_of_other_kinds(torch):
    numbers = torch.tensor([1.0, 2.0, 13.0, 13.0, 13.0, 13.0])
    indices = torch.tensor([[0, 2, 13, 13]])
    kinds = {
        torch.sparse_coo_tensor(indices[:, :2], numbers[:2], (3,)): [16, 8],
        torch.quantize_per_tensor(numbers, 1.0, 0, torch.qint8)[:2]: [2],
        torch.quantize_per_tensor(numbers, 1.0, 0, torch.qint32)[1::3]: [8],
        torch.quantize_per_tensor(numbers, 1.0, 0, torch.quint4x2)[:2]: [1],
    }
    for tensor, sizes in kinds.items():
        for obj in (tensor, ptfmt.open(torch_saved(torch, tensor)).tree):
            assert list(map(len, stored(saved(obj)))) == sizes
            loaded = torch_loaded(torch, obj)
            dense = torch.Tensor.to_dense if tensor.is_sparse else torch.Tensor.dequantize
            assert torch.equal(dense(loaded), dense(tensor))


def test_the_values_of_a_jagged_tensor(torch):
    values = torch.arange(12.0).reshape(6, 2)
    jagged = torch.nested.nested_tensor_from_jagged(values[:3], torch.tensor([0, 1, 3, 9])[:3])
    with ptfmt.open(torch_saved(torch, jagged)) as checkpoint:
        data = saved(checkpoint.tree, allow_globals=checkpoint.foreign_globals)
    assert [size for size in map(len, stored(data)) if size] == [24, 24]
    assert [item.tolist() for item in ptfmt.load(data).unbind()] == [[[0, 1]], [[2, 3], [4, 5]]]


def test_plan_and_create_agree_with_save(torch, tmp_path):
    x = grid(torch, 6, 8)
    obj = {"a": x[1:3, 2:], "b": x[5]}
    for options in ({}, {"whole_storages": True}):
        data = saved(obj, **options)
        layout = ptfmt.plan(obj, **options)
        assert layout.size == len(data)
        assert (
            np.frombuffer(data, np.int32, 8, layout.tensors["b"].offset).tolist() == x[5].tolist()
        )
        ptfmt.create(obj, tmp_path / "archive.pt", **options)
        assert (tmp_path / "archive.pt").read_bytes() == data


def test_reserved_space_keeps_its_size(torch, tmp_path):
    view = grid(torch, 6, 8)[1]
    with torch.serialization.skip_data():
        torch.save(view, tmp_path / "archive.pt")
    assert saved(view, skip_data=True) == (tmp_path / "archive.pt").read_bytes()
    layout = ptfmt.create({"v": view.to("meta")[:2]}, tmp_path / "m.pt")
    assert [record.nbytes for record in layout.records if record.name == "data/0"] == [32]


@pytest.mark.parametrize("whole", [False, True])
def test_a_writer_writes_a_partly_shown_tensor_by_itself(torch, whole):
    x, file = grid(torch, 4, 2), io.BytesIO()
    with ptfmt.open(torch_saved(torch, [x[0], x[1], x[1, :1]])) as checkpoint:
        first, *others = checkpoint.tree
        with ptfmt.Writer(file, whole_storages=whole) as writer:
            writer["a"], writer["b"] = first, others
    assert stored_numbers(file.getvalue()) == list(range(8 if whole else 4))
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert [t.tolist() for t in (loaded["a"], *loaded["b"])] == [[0, 1], [2, 3], [2]]


def test_a_damaged_storage_is_not_passed_on_in_part(torch):
    x = torch.full((100,), 0x51515151, dtype=torch.int32)
    data = torch_saved(torch, {"v": x[:2]}).replace(b"QQQQ", b"QQQR", 1)
    with ptfmt.open(data) as checkpoint, pytest.raises(ptfmt.CorruptError, match="'v'"):
        saved(checkpoint.tree)


def test_a_part_is_not_tied_to_the_callers_own_copy_of_it():
    half = ptfmt.Tensor.from_storage(ptfmt.Storage.from_array(np.arange(8.0)), "float64", (4,))
    loaded = ptfmt.load(saved({"weight": half, "average": ptfmt.lazy.from_array(half)}))
    assert loaded["weight"].tolist() == loaded["average"].tolist() == [0, 1, 2, 3]
    assert not np.shares_memory(loaded["weight"], loaded["average"])
