"""torch's own values given to `save`, `plan`, `Writer` and `create`, against `torch.save`."""

import io
import os
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptfmt
from ptfmt._bridge import from_torch
from tests.support.memory import traced
from tests.support.saving import saved, to_torch, torch_saved
from tests.support.strategies import FULL_MEMO, structures

from .tensors import (
    dense_dtypes,
    families,
    quantized_tensors,
    random_tensor,
    sparse_tensors,
    tied_model,
)

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]


@given(structures, st.booleans())
def test_any_structure(torch, obj, late):
    obj = to_torch(torch, [FULL_MEMO, obj] if late else obj)
    assert saved(obj) == torch_saved(torch, obj)


@settings(max_examples=60)
@given(st.data(), st.booleans())
def test_views_ties_parameters_and_attributes(torch, data, late):
    groups = data.draw(st.lists(families(torch), min_size=1, max_size=5))
    tensors = [tensor for group in groups for tensor in group]
    state = OrderedDict((f"w{n}", tensor) for n, tensor in enumerate(tensors))
    obj = [FULL_MEMO, state, groups] if late else state
    assert saved(obj, whole_storages=True) == torch_saved(torch, obj)


def test_every_dtype(torch):
    obj = [random_tensor(torch, (3, n), dtype) for dtype in dense_dtypes(torch) for n in (0, 1, 2)]
    assert saved(obj) == torch_saved(torch, obj)


@pytest.mark.parametrize("odd", [None, "tie", "same", "parameter", "conj", "note", "meta", "name"])
def test_long_state_dicts(torch, odd):
    """Runs of tensors are written in one step, unless one of them is unusual."""
    state = OrderedDict((f"é{n}", torch.full((n % 3, 2), 1j * n)) for n in range(3100))
    plain = state["é1501"]
    if odd == "note":
        plain.note = 1
    others = {
        "tie": state["é1400"][1:],
        "same": state["é5"],
        "parameter": torch.nn.Parameter(plain),
        "conj": plain.conj(),
        "meta": plain.to("meta"),
    }
    state["é1501"] = others.get(odd, plain)
    state["é2500"] = state["é1700"].detach() if odd == "tie" else state["é2500"]
    obj = [list(state)[1600] if odd == "name" else None, state, list(state)[2700], state["é2999"]]
    assert saved(obj) == torch_saved(torch, obj)


@pytest.mark.parametrize("odd", [None, 255, 256, -1, True, "text", "key", "two", "same", "empty"])
def test_long_metadata(torch, odd):
    """Runs of its entries are written in one step too."""
    state = torch.nn.Sequential(*[torch.nn.PReLU() for _ in range(300)]).state_dict()
    entries = state._metadata
    others = {"key": {"new": 1}, "two": {"version": 1, 2: 3}, "same": entries["199"], "empty": {}}
    entries["200"] = others.get(odd, {"version": 1 if odd is None else odd})
    obj = [state, entries["260"], list(entries)[270], torch.ones(1)]
    assert saved(obj) == torch_saved(torch, obj)


def test_a_run_of_tensors_still_has_each_one_checked(torch):
    state = {f"w{n}": torch.ones(2) for n in range(400)}
    with pytest.raises(ptfmt.UnsupportedError, match=r"'again'.*viewed both as"):
        saved(state | {"again": state["w200"].view(torch.int32)})
    with pytest.raises(ptfmt.NoDataError, match=r"'w200'.*reserved"):
        saved(state | {"w200": ptfmt.empty(2, "float32")})
    file = io.BytesIO()
    with ptfmt.open(saved(state)) as ck, ptfmt.Writer(file) as writer:
        writer["first"], writer["second"] = dict(ck), dict(ck)
    first, second = torch.load(io.BytesIO(file.getvalue())).values()
    assert [t.data_ptr() for t in first.values()] == [t.data_ptr() for t in second.values()]


@pytest.mark.parametrize("nbytes", [2**17, 2**17 + 1, 2**23 + 5])
def test_sizes_around_the_thresholds(torch, tmp_path, nbytes):
    obj = [torch.ones(3), random_tensor(torch, (nbytes,), torch.uint8), torch.ones(1)]
    ptfmt.save(obj, tmp_path / "archive.pt")
    assert (tmp_path / "archive.pt").read_bytes() == saved(obj) == torch_saved(torch, obj)


@pytest.mark.parametrize("writes", ["whole", "short", "joined"])
@pytest.mark.parametrize(("count", "nbytes"), [(700, 8100), (700, 8300), (31, 2**17), (70, 2**17)])
def test_batches_on_threads_and_unjoined(torch, tmp_path, monkeypatch, count, nbytes, writes):
    obj = [random_tensor(torch, (nbytes,), torch.uint8, seed) for seed in range(count)]
    obj[20][:4] = torch.tensor(list(b"PK\x07\x08"))  # This changes torch's serialization id.
    obj[22:22] = [torch.ones(0), torch.tensor(list(b"PK\x07\x08"), dtype=torch.uint8)]
    if writes == "short":
        monkeypatch.setattr(os, "pwritev", lambda fd, parts, at: os.pwrite(fd, parts[0][:9], at))
    if writes == "joined":
        monkeypatch.delattr(os, "pwritev")
    ptfmt.save(obj, tmp_path / "archive.pt")
    assert (tmp_path / "archive.pt").read_bytes() == saved(obj) == torch_saved(torch, obj)


def test_sparse_quantized_and_nested(torch):
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.zeros(1, 3)])
    tensors = [*sparse_tensors(torch).values(), *quantized_tensors(torch).values(), nested]
    tensors[0].note = torch.ones(1)
    for obj in (*tensors, tensors):
        assert saved(obj, whole_storages=True) == torch_saved(torch, obj)


def test_a_training_checkpoint(torch):
    model = tied_model(torch)
    moments = {p: {"step": torch.tensor(1.0), "mean": p.detach() * 2} for p in model.parameters()}
    obj = {
        "model": model.state_dict(),
        "parameters": model.state_dict(keep_vars=True),
        "optimizer": {"state": dict(enumerate(moments.values())), "betas": (0.9, 0.99)},
        "by parameter": moments,
        "rng": torch.get_rng_state(),
        "not a leaf": model[2].bias * 2,
    }
    assert saved(obj) == torch_saved(torch, obj)
    assert ptfmt.plan(obj).size == len(saved(obj))
    assert type(obj["model"]["0.weight"]) is torch.Tensor


def test_small_values_storages_keys_and_cycles(torch):
    weight = torch.arange(4.0)
    obj = {
        torch.bfloat16: {torch.int8, torch.device("cuda", 1), torch.Size([2]), 5},
        (torch.device("cpu"), 1): [torch.sparse_csr, torch.per_channel_affine, torch.qint8],
        "storages": [weight.storage(), weight, torch.ones(2).untyped_storage()],
        "meta": [torch.empty(4, 3, device="meta")[1:].t(), tied_model(torch).to("meta")[2].bias],
    }
    obj["cycle"] = [obj, (obj["meta"],)]
    assert saved(obj) == torch_saved(torch, obj)


def test_among_ptfmts_own_values(torch):
    ours = ptfmt.tensor(np.ones(2), attrs={"scale": torch.ones(1)})
    theirs = torch.ones(2, dtype=torch.float64)
    theirs.scale = torch.ones(1)
    assert saved([ours, torch.int8]) == torch_saved(torch, [theirs, torch.int8])
    assert type(ours.attrs["scale"]) is torch.Tensor
    plain = {"w": np.ones(2)}
    assert from_torch(plain) is plain


def test_no_copy_is_made_and_the_storage_stays_resizable(torch, tmp_path):
    big = torch.ones(2**23)
    ptfmt.save(big[:1].clone(), tmp_path / "a.pt")
    assert from_torch(big).numpy().ctypes.data == big.data_ptr()
    with traced() as memory:
        ptfmt.save({"big": big}, tmp_path / "a.pt")
    assert memory.peak < big.nbytes // 4
    assert big.untyped_storage().resizable()


def test_an_accelerators_tensors_come_in_pieces_and_keep_their_tag(torch, monkeypatch, tmp_path):
    """The tag chooses the way, so the copies that a GPU would make run on the CPU here."""
    index = 1  # torch makes such a tag anew for each use, which shows in the pickle.
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: f"cuda:{index}")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    big = random_tensor(torch, (2**22 + 2**21 + 3,), torch.float32)
    obj = {"empty": torch.ones(0), "big": big, "view": big[5:9], "small": torch.ones(3).bfloat16()}
    expected, copied, copy = torch_saved(torch, obj), [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda a, b: copied.append(b.nbytes) or copy(a, b))
    ptfmt.save(obj, tmp_path / "archive.pt")
    assert (tmp_path / "archive.pt").read_bytes() == expected
    assert max(copied) <= 2**23
    assert sum(copied) >= big.nbytes

    def fail(target, source):
        if source.nbytes > 100:
            raise RuntimeError("CUDA error: device-side assert\nand much advice")
        return copy(target, source)

    monkeypatch.setattr(torch.Tensor, "copy_", fail)
    with pytest.raises(ptfmt.UnsupportedError, match=r"'big': torch raised .*side assert$"):
        ptfmt.save(obj, tmp_path / "archive.pt")
    assert (tmp_path / "archive.pt").read_bytes() == expected


def test_what_is_refused_is_named(torch):
    class Tagged(torch.Tensor):
        def __reduce_ex__(self, protocol):
            raise AssertionError("it was called")

    freed, noted, ones = torch.ones(3), torch.ones(1), torch.ones(2)
    freed.untyped_storage().resize_(0)
    noted.inner = [torch.ones(1).as_subclass(Tagged)]
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    refusals = [
        (noted.inner[0], r"Tagged.*as_subclass\(torch.Tensor\)"),
        (noted, "Tagged"),
        (tied_model(torch), r"state_dict\(\)"),
        (torch.nn.LazyLinear(2).weight, "run the module once"),
        (freed, "needs 12 bytes"),
        (fake, "fake.*ptfmt.create"),
        (torch.ones(2).to_mkldnn(), "to_dense"),
        (torch.empty(2, dtype=torch.uint4), "uint4"),
        (torch._efficientzerotensor(3), "gave it none|torch raised|needs 12 bytes"),
        (torch._C._functorch._add_batch_dim(torch.ones(2, 2), 0, 1), "torch raised"),
        (ones.view(torch.int32), "viewed both as"),
    ]
    for value, words in refusals:
        with pytest.raises(ptfmt.Error, match=f"'bad'.*({words})"):
            saved({"good": ones, "bad": value})


@pytest.mark.parametrize("kind", [list, tuple])
def test_attributes_that_are_nested_too_deeply(torch, kind):
    tensor = torch.ones(1)
    tensor.note = kind()
    for _ in range(2000):
        tensor.note = kind([tensor.note])
    with pytest.raises(ptfmt.LimitError):
        saved(tensor)


def test_convert(torch, tmp_path):
    state = tied_model(torch, torch.bfloat16).state_dict()
    ptfmt.convert(state, tmp_path / "archive.pt")
    loaded = torch.load(tmp_path / "archive.pt", weights_only=True)
    assert [name for name in state if not torch.equal(loaded[name], state[name])] == []
    assert loaded["0.weight"].data_ptr() == loaded["2.weight"].data_ptr()


def test_a_storage_that_is_freed_before_it_is_read(torch):
    tensor = torch.ones(5)
    ours = from_torch({"w": tensor})
    tensor.untyped_storage().resize_(4)
    with pytest.raises(ptfmt.NoDataError, match=r"'w'.*freed"):
        saved(ours)


def test_writer(torch):
    file, buffer = io.BytesIO(), torch.zeros(3, dtype=torch.bfloat16)
    with ptfmt.Writer(file) as writer:
        writer["first"] = buffer
        with pytest.raises(ptfmt.UnsupportedError, match="state_dict"):
            writer["model"] = tied_model(torch)
        writer["second"] = [buffer.add_(1), buffer[1:], torch.float16]
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    whole, view, dtype = loaded["second"]
    assert (loaded["first"].tolist(), whole.tolist(), dtype) == ([0] * 3, [1] * 3, torch.float16)
    assert view.data_ptr() == whole[1:].data_ptr()


def test_skip_data(torch):
    state = tied_model(torch).state_dict()
    with torch.serialization.skip_data():
        expected = torch_saved(torch, state)
    ours = ptfmt.open(saved(state, skip_data=True))
    theirs = ptfmt.open(expected)
    assert [t.file_offset for t in ours.values()] == [t.file_offset for t in theirs.values()]


@pytest.mark.parametrize(
    "use",
    [
        lambda t: ptfmt.save(t, io.BytesIO()),
        lambda t: ptfmt.save_async(t, io.BytesIO()).result(),
        lambda t: ptfmt.load_into(t, np.arange(4)),
        lambda t: ptfmt.lazy.from_array(t).numpy(),
        lambda t: ptfmt.lazy.from_function(t.__getitem__, 4, "int64").numpy(),
        lambda t: ptfmt.tensor(np.arange(4)) == t,
        lambda t: ptfmt.tensor(np.arange(4))[t],
    ],
)
def test_a_storage_stays_resizable_as_fsdp_needs(torch, use):
    tensor = torch.arange(4)
    use(tensor)
    assert tensor.untyped_storage().resizable()
