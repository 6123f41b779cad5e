import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from ptfmt import JaggedTensor, NestedTensor
from tests.support.arrays import numpy_dtype, ramp, repeated, same_bits
from tests.support.cases import case, case_id, cases
from tests.support.processes import run_python
from tests.support.saving import saved, saved_again, torch_loaded, torch_saved
from tests.support.tensors import array_of, both_ways, described_x, opaque_call, reference

MODULE = "torch.nested._internal.nested_tensor"


def same_items(ours, theirs):
    return len(ours) == len(theirs) and all(map(same_bits, ours, theirs))


@pytest.mark.parametrize("path", cases("nested"), ids=case_id)
def test_items_are_torchs(path):
    items = list(map(array_of, described_x(path)["items"]))
    for source in (path, saved(ptfmt.load(path))):
        for nested in both_ways(source):
            assert len(nested) == len(items)
            assert same_items(nested.unbind(), items)


def test_jagged_attributes():
    for x in both_ways(case("nested/jagged_cached")):
        assert (x.shape, x.layout, x.size) == ((3, None, 3), "jagged", 18)
        assert (x.min_seqlen, x.max_seqlen, x.lengths) == (1, 3, None)
        assert np.asarray(x.offsets).tolist() == [0, 2, 3, 6]
    for x in both_ways(case("nested/jagged_max_seqlen")):
        assert (x.min_seqlen, x.max_seqlen) == (None, 3)
    for x in both_ways(case("nested/jagged_index_2")):
        assert (x.shape, x.ragged_idx) == ((2, 2, None), 2)
    assert ptfmt.load(case("nested/jagged_requires_grad"))["x"].requires_grad
    assert list(ptfmt.open(case("nested/jagged_cached").read_bytes())) == ["x"]


def test_reprs():
    jagged = JaggedTensor(ramp(7, 2), [0, 3, 7], [2, 3])
    assert repr(jagged) == "<JaggedTensor float32 (2, None, 2), 7 entries, with lengths>"
    strided = NestedTensor(ptfmt.empty(2, "int8"), [[2]], [[1]], [0])
    assert repr(strided) == "<NestedTensor int8 (1, None), no data>"


def test_to_padded():
    gapped = JaggedTensor(ramp(7), [4, 0, 7], [3, 1])
    assert gapped.to_padded(-1).tolist() == [[5, 6, 7], [1, -1, -1]]
    strided = NestedTensor.from_arrays([ramp(1, 2), ramp(2, 1)])
    assert strided.to_padded(0).tolist() == [[[1, 2], [0, 0]], [[1, 0], [2, 0]]]
    assert NestedTensor.from_arrays([ramp(), ramp()]).to_padded(0).tolist() == [1, 1]
    assert JaggedTensor(ramp(0, 2), [0]).to_padded(0).shape == (0, 0, 2)


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        ("uint8", [255, 2.0, np.int64(3)], [-1, 256, 0.5, np.nan, np.inf, "0", None]),
        ("int64", [2**63 - 1, -100], [2**63]),
        ("bool", [True, 0], [2]),
        ("float16", [-np.inf, 0.5], [-1e9, 1j, 10**400]),
        ("bfloat16", [-np.inf, -2], [np.ones(2)]),
        ("float8_e4m3fn", [448], [-np.inf]),
        ("complex64", [1j, 2], []),
    ],
)
def test_the_fill_is_never_wrapped_or_cut(dtype, good, bad):
    jagged = JaggedTensor(np.ones(1, numpy_dtype(dtype)), [0, 0, 1])
    assert [jagged.to_padded(fill)[0].item() for fill in good] == good
    for fill in bad:
        with pytest.raises(ptfmt.UnsupportedError, match="cannot fill"):
            jagged.to_padded(fill)


def test_padding_past_the_limit_is_refused():
    lopsided = JaggedTensor(np.ones(2**17, np.float32), [0] * 2**14 + [2**17])
    with ptfmt.open(saved({"x": lopsided})) as ck:
        with pytest.raises(ptfmt.LimitError, match=r"tensor 'x'.*padding comes to 8.0 GiB"):
            ck["x"].to_padded(0)
        assert len(ck["x"].unbind()) == 2**14


def test_endless_items_are_refused():
    fields = {"values": ramp(1), "offsets": repeated(0, 2**40)}
    data = saved({"x": opaque_call(f"{MODULE}._rebuild_njt", fields)})
    for use in (lambda: ptfmt.load(data), ptfmt.open(data)["x"].unbind):
        with pytest.raises(ptfmt.LimitError, match="tensor 'x'"):
            use()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: JaggedTensor(ramp(3), [0, 2, 1]), "decrease, from 2 to 1"),
        (lambda: JaggedTensor(ramp(3), [0, 4]), "holds 4"),
        (lambda: JaggedTensor(ramp(3), []), "one entry more"),
        (lambda: JaggedTensor(ramp(3), [[0, 3]]), "must be a vector"),
        (lambda: JaggedTensor(ramp(3), [0.0, 3.0]), "must be integers"),
        (lambda: JaggedTensor(ramp(3), [1, 3], [3]), "lengths holds 3"),
        (lambda: JaggedTensor(ramp(3), [1, 3], [-1]), "lengths holds -1"),
        (lambda: JaggedTensor(ramp(3), [1, 3], [2**63 - 1]), "lengths holds"),
        (lambda: JaggedTensor(ramp(3), [0, 3], [1, 1]), "lengths has the shape"),
        (lambda: JaggedTensor(ramp(3), [0, 3], ragged_idx=0), "ragged_idx is 0"),
        (lambda: JaggedTensor(ramp(), [0]), "ragged_idx is 1"),
        (lambda: JaggedTensor(ramp(3), [0, 3], max_seqlen=2), "max_seqlen=2"),
        (lambda: JaggedTensor(ramp(3), [0, 3], min_seqlen=4), "min_seqlen=4"),
        (lambda: JaggedTensor(ramp(3), [0, 3], min_seqlen=-1), "not a length"),
        (lambda: JaggedTensor(ramp(3), ptfmt.empty(2, "int64", device="cuda:0")), "both"),
        (lambda: JaggedTensor.from_arrays([]), "at least one"),
        (lambda: JaggedTensor.from_arrays([ramp(1), ramp(1, dtype="int8")]), "item 1 is int8"),
        (lambda: JaggedTensor.from_arrays([ramp(1, 2), ramp(2, 1)]), "NestedTensor can hold"),
        (lambda: JaggedTensor.from_arrays([ramp(1, 2), ramp(1, 3)], 1), "differ along axis 1"),
        (lambda: NestedTensor.from_arrays([ramp(1), ramp(1, 1)]), "of rank 2"),
        (lambda: NestedTensor(ramp(2, 2), [[2]], [[1]], [0]), "a vector and a matrix"),
        (lambda: NestedTensor(ramp(4), [[2]], [[1, 1]], [0]), "strides has the shape"),
        (lambda: NestedTensor(ramp(4), [[2]], [[1]], [0, 2]), "offsets has the shape"),
        (lambda: NestedTensor(ramp(4), [[2]], [[4]], [0]), "item 0"),
        (lambda: NestedTensor(ramp(4), [[1], [2]], [[1], [-1]], [0, 1]), "item 1"),
        (lambda: NestedTensor(ramp(4), [[5]], [[2**62]], [0]), "item 0"),  # 4 * 2**62 wraps to 0
        (lambda: NestedTensor(repeated(1, 4), [[2]], [[1]], [0]), "does not fill its storage"),
    ],
)
def test_constructors_refuse(make, cause):
    with pytest.raises(ptfmt.Error, match=cause):
        make()


@pytest.mark.parametrize(
    ("fields", "state", "cause"),
    [
        ({"offsets": None}, None, "None as its offsets"),
        ({"hidden": ramp(1)}, None, "no field 'hidden'"),
        ({"_metadata_cache": {"hidden": ramp(1)}}, None, "caches no 'hidden'"),
        ({"_metadata_cache": {"max_seqlen": "3"}}, None, "not a length"),
        ({}, {"_offsets": np.array([0, 1])}, "two different offsets"),
        ({}, 7, "7 as a jagged tensor's attributes"),
    ],
)
def test_odd_jagged_files_are_refused(fields, state, cause):
    keywords = {"values": ramp(3), "offsets": np.array([0, 3]), **fields}
    names = reference(f"{MODULE}._rebuild_njt"), reference(f"{MODULE}.NestedTensor")
    data = saved(
        {"x": opaque_call("torch._tensor._rebuild_from_type_v2", *names, (keywords,), state)}
    )
    with pytest.raises(ptfmt.Error, match=f"tensor 'x'.*{cause}"):
        ptfmt.load(data)


def test_a_new_jagged_tensor_takes_the_minimal_form():
    values = array_of(described_x(case("nested/jagged_minimal"))["details"]["values"])
    expected = case("nested/jagged_minimal").read_bytes()
    assert saved({"x": JaggedTensor(values, [0, 1, 3])}) == expected


def test_an_opened_jagged_tensor_can_be_edited():
    with ptfmt.open(case("nested/jagged_cached")) as ck:
        x = ck["x"]
        x.values, x.offsets = ramp(6), np.array([0, 1, 6])
        with pytest.raises(ptfmt.CorruptError, match="max_seqlen=3"):
            saved(x)
        x.max_seqlen = 5
        edited = ptfmt.load(saved(x))
    assert [item.tolist() for item in edited.unbind()] == [[1], [2, 3, 4, 5, 6]]
    assert (edited.min_seqlen, edited.max_seqlen) == (1, 5)
    with ptfmt.open(case("nested/jagged_minimal")) as ck:
        ck["x"].lengths = np.array([1, 1])
        assert [len(item) for item in ptfmt.load(saved(ck["x"])).unbind()] == [1, 1]


def test_index_parts_follow_the_values_device():
    jagged = JaggedTensor(ptfmt.tensor(ramp(3), device="cuda:1"), [0, 1, 3], [1, 1])
    reopened = ptfmt.open(saved(jagged)).tree
    assert [x.device for x in (reopened, reopened.offsets, reopened.lengths)] == ["cuda:1"] * 3


def unbound(nested):
    return [item.numpy() for item in nested.detach().unbind()]


@pytest.mark.torch
@given(
    lengths=st.lists(st.integers(0, 4), min_size=1, max_size=4),
    before=st.lists(st.integers(1, 3), max_size=2),
    after=st.lists(st.integers(1, 3), max_size=1),
    gaps=st.booleans(),
    cached=st.booleans(),
)
def test_jagged_against_torch(torch, lengths, before, after, gaps, cached):
    offsets = np.cumsum([0, *lengths]) + gaps * np.arange(len(lengths) + 1)
    values, ragged_idx = ramp(*before, offsets[-1], *after), len(before) + 1
    parts = values, offsets, np.array(lengths) if gaps else None
    bounds = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)} if cached else {}
    tensors = [None if part is None else torch.from_numpy(part) for part in parts]
    theirs = torch.nested.nested_tensor_from_jagged(*tensors, ragged_idx, **bounds)
    data, items = torch_saved(torch, {"x": theirs}), unbound(theirs)
    assert saved_again(data) == data
    for ours in both_ways(data):
        assert same_items(ours.unbind(), items)
    for ours in (JaggedTensor(*parts, ragged_idx, **bounds), ptfmt.load(data)["x"]):
        returned = torch_loaded(torch, ours)
        assert same_items(unbound(returned), items)
        assert returned._maybe_min_seqlen == bounds.get("min_seqlen")
        assert returned._maybe_max_seqlen == bounds.get("max_seqlen")
    joined = JaggedTensor.from_arrays(items, ragged_idx)
    assert same_items(unbound(torch_loaded(torch, joined)), items)
    if cached and not gaps and max(lengths):
        assert same_bits(joined.to_padded(-2), theirs.to_padded_tensor(-2).numpy())


@pytest.mark.torch
@given(st.data(), st.integers(1, 3))
def test_strided_against_torch(torch, data, rank):
    shape = st.lists(st.integers(0, 3), min_size=rank, max_size=rank)
    items = [ramp(*sizes) for sizes in data.draw(st.lists(shape, min_size=1, max_size=4))]
    theirs = torch.nested.nested_tensor(list(map(torch.from_numpy, items)))
    ours = NestedTensor.from_arrays(items)
    assert same_items(ptfmt.load(torch_saved(torch, theirs)).unbind(), items)
    assert same_items(unbound(torch_loaded(torch, ours)), items)
    if ours.size:
        assert saved(ours) == torch_saved(torch, theirs)
        assert same_bits(ours.to_padded(-2), theirs.to_padded_tensor(-2).numpy())


@pytest.mark.torch
@pytest.mark.parametrize("kind", [JaggedTensor, NestedTensor])
def test_options_reach_torch(torch, kind):
    def through_torch(**options):
        return torch_loaded(torch, kind.from_arrays([ramp(1, 2), ramp(2, 2)], **options))

    assert not through_torch().requires_grad
    assert through_torch(requires_grad=True).requires_grad
    assert through_torch(attrs={"role": "batch"}).role == "batch"
    parameter = through_torch(parameter=True, requires_grad=True)
    assert isinstance(parameter, torch.nn.Parameter)
    assert parameter.requires_grad
    data = torch_saved(torch, parameter)
    assert ptfmt.load(data).is_parameter
    assert saved_again(data) == data


@pytest.mark.torch
def test_shared_offsets_stay_one_ragged_size(torch):
    first = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(2, 2)], layout=torch.jagged)
    data = torch_saved(torch, [first, first * 2])
    assert saved_again(data) == data
    a, b = torch.load(io.BytesIO(saved(ptfmt.load(data))))
    assert (a + b).values().tolist() == [[3, 3]] * 3


@pytest.mark.torch
def test_what_ptfmt_writes_needs_no_further_import(tmp_path):
    ptfmt.save(JaggedTensor(ramp(3), [0, 1, 3], min_seqlen=1, max_seqlen=2), tmp_path / "new.pt")
    with ptfmt.open(case("nested/jagged_cached")) as ck:
        ptfmt.save(ptfmt.strip_marks(ck["x"]), tmp_path / "stripped.pt")
    for name in ("new.pt", "stripped.pt"):
        assert b"_dynamo" not in (tmp_path / name).read_bytes()
    script = "import torch; print(torch.load('new.pt', weights_only=True)._maybe_max_seqlen)"
    assert run_python("-c", script, cwd=tmp_path).strip() == "2"


@pytest.mark.parametrize(
    "name, value",
    [
        ("offsets", np.array([0, 1, 4])),
        ("offsets", ptfmt.tensor(np.array([0, 1, 4]))),
        ("lengths", np.array([3, 2])),
        ("max_seqlen", 1),
    ],
)
def test_an_edit_cannot_leave_bounds_by_which_torch_would_cut_items(name, value, tmp_path):
    batch = ptfmt.JaggedTensor(np.arange(4.0), [0, 2, 4], max_seqlen=2)
    ptfmt.save(batch, tmp_path / "batch.pt")
    with ptfmt.open(tmp_path / "batch.pt") as checkpoint:
        setattr(checkpoint.tree, name, value)
        with pytest.raises(ptfmt.CorruptError, match="set those to None"):
            ptfmt.save(checkpoint.tree, tmp_path / "edited.pt")
        checkpoint.tree.max_seqlen = None
        ptfmt.save(checkpoint.tree, tmp_path / "edited.pt")
