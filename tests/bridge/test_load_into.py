"""`load_into` in one process. tests/bridge/test_resuming.py has the ranks."""

import collections
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from ptfmt._io.threads import SPAN
from ptfmt._storage.store import SMALL
from tests.support.memory import traced
from tests.support.saving import saved, torch_saved

from .tensors import dense_dtypes, random_tensor, tied_model

# In a batch, by itself, and in several spans, each with a last piece that is short.
ROWS = [3, SMALL // 400, SMALL // 400 + 1, SPAN // 400 + 7]


def numbers(rows):
    return np.arange(rows * 100, dtype=np.float32).reshape(rows, 100)


def damaged(data, values):
    """The file with one bit changed in the last of `values`."""
    at = data.index(values.ravel()[-4:].tobytes())
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


LAYOUTS = {
    "C": lambda rows: np.zeros((rows, 100), np.float32),
    "Fortran": lambda rows: np.zeros((100, rows), np.float32).T,
    "gaps": lambda rows: np.zeros((rows, 203), np.float32)[:, 1:201:2],
    "backwards": lambda rows: np.zeros((rows, 100), np.float32)[::-1],
    "big-endian": lambda rows: np.zeros((rows, 100), ">f4"),
    "a field": lambda rows: np.zeros((rows, 100), "u1, f4")["f1"],
    "wider": lambda rows: np.zeros((rows, 100), np.float64),
}


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_of_any_layout(layout, rows):
    values = numbers(rows)
    data = saved({"plain": values, "transposed": np.asfortranarray(values)})
    target = {name: LAYOUTS[layout](rows) for name in ("plain", "transposed")}
    assert ptfmt.load_into(target, data) == ([], [])
    assert all(np.array_equal(array, values) for array in target.values())


def test_what_lies_between_the_elements_is_kept():
    grid = np.full((4, 6), -1.0)
    ptfmt.load_into(
        [grid[1:3, ::2], grid[3, 5, ...], grid[:0]], [np.ones((2, 3)), np.array(7.0), grid[:0]]
    )
    expected = np.full((4, 6), -1.0)
    expected[1:3, ::2], expected[3, 5] = 1, 7
    assert np.array_equal(grid, expected)


@pytest.mark.parametrize("name", ["m.pt", "m.safetensors", "m.npz"])
@pytest.mark.parametrize("shards", [None, 500])
def test_every_format(tmp_path, name, shards):
    state = {"a": numbers(2), "b": numbers(ROWS[2]), "c": np.arange(3)}
    if name.endswith("npz"):
        shards = None
    written = ptfmt.convert(state, tmp_path / name, max_shard_size=shards)
    target = {name: np.zeros_like(array) for name, array in state.items()}
    ptfmt.load_into(target, written.files[-1])
    assert all(np.array_equal(target[name], state[name]) for name in state)


def test_an_open_checkpoint_stays_open_and_progress_ends_at_the_total():
    values, calls = numbers(ROWS[-1]), []
    with ptfmt.open(saved({"w": values})) as checkpoint:
        target = {"w": np.zeros_like(values)}
        ptfmt.load_into(target, checkpoint, progress=lambda *call: calls.append(call))
        assert checkpoint["w"][1, 0] == 100
    assert calls[-1] == (values.nbytes, values.nbytes)


def test_no_second_copy_is_made(tmp_path):
    values = numbers(4 * ROWS[-1])
    ptfmt.save({"w": values}, tmp_path / "a.pt")
    target = {"w": np.zeros_like(values)}
    ptfmt.load_into(target, tmp_path / "a.pt")  # for the imports
    with traced() as memory:
        ptfmt.load_into(target, tmp_path / "a.pt")
    assert memory.peak < values.nbytes // 16


def test_choosing_and_renaming():
    run = {"model": {"module.a": np.ones(2), "module.old": np.full(2, 2.0)}, "other": np.ones(1)}
    data = saved(run)
    target = {"a": np.zeros(2), "new": np.zeros(2)}
    ptfmt.load_into(target, data, key="model", strip_prefix="module", rename=[("old", "new")])
    assert (target["a"].tolist(), target["new"].tolist()) == ([1, 1], [2, 2])
    ptfmt.load_into(target["a"], data, key="model.module.old")
    assert target["a"].tolist() == [2, 2]
    found = ptfmt.load_into({"other": np.zeros(1), "x": np.zeros(1)}, data, strict=False)
    assert (found.missing, found.unexpected) == (["x"], ["model.module.a", "model.module.old"])
    assert ptfmt.load_into({"other": np.zeros(1)}, data, exclude="model") == ([], [])
    with pytest.raises(ptfmt.UnsupportedError, match=r"lacks 'a', 'new'.*key='model.module'"):
        ptfmt.load_into(target, data)
    with pytest.raises(ptfmt.UnsupportedError, match="no name begins with 'typo'"):
        ptfmt.load_into(target, data, strip_prefix="typo", strict=False)


@pytest.mark.parametrize(
    ("last", "source", "message"),
    [
        (np.zeros(2), {}, "the checkpoint lacks 'last'"),
        (None, {"last": np.ones(2)}, "the target lacks 'last'"),
        (np.zeros(2), {"last": np.ones((2, 1))}, r"'last'.*\(2, 1\).*\(2,\)"),
        (np.zeros(2), {"last": np.ones(2, np.int64)}, "'last'.*only floats"),
        (np.zeros(2, np.int32), {"last": np.ones(2, np.int64)}, "'last'.*only floats"),
        (np.zeros(2), {"last": ptfmt.lazy.astype(np.ones(2), "float8_e4m3fn")}, "float8.*'last'"),
        (np.zeros(2), {"last": ptfmt.empty(2, "float64", device="meta")}, "'last'.*meta"),
        (np.zeros(2), {"last": ptfmt.SparseTensor([[0]], np.ones(1), (2,))}, "'last'.*Sparse"),
        (np.frombuffer(bytes(16)), {"last": np.ones(2)}, "'last'.*read-only"),
        (np.ndarray(2, float, bytearray(8), 0, (0,)), {"last": np.ones(2)}, "'last'.*expanded"),
        (collections.deque([np.zeros(2)]), {}, "'last'.*cannot be filled"),
        (ptfmt.tensor(np.zeros(2)), {"last": np.ones(2)}, "'last'.*cannot be filled"),
    ],
)
def test_a_refusal_changes_nothing(last, source, message):
    target = {"first": np.zeros(2), "last": last}
    with pytest.raises(ptfmt.Error, match=message) as caught:
        ptfmt.load_into(target, saved({"first": np.ones(2), **source}))
    assert not target["first"].any()
    assert "overwritten" not in str(caught.value)


def test_bad_arguments():
    with pytest.raises(ptfmt.UnsupportedError, match="the target comes first"):
        ptfmt.load_into("model.pt", {"w": np.ones(1)})
    with pytest.raises(ptfmt.UnsupportedError, match="process group"):
        ptfmt.load_into({}, {}, group="world")


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("layout", ["C", "gaps", "wider"])
@pytest.mark.parametrize("shown", [np.s_[:], np.s_[:2]], ids=["whole", "part"])
def test_damage_raises_and_says_that_the_target_has_changed(layout, rows, shown):
    values = numbers(rows)
    with ptfmt.open(saved({"w": values})) as ck:
        view = ptfmt.Tensor.from_storage(ck["w"].storage, "float32", values[shown].shape)
        data = damaged(saved({"good": np.ones(2), "w": view}, whole_storages=True), values)
    target = {"good": np.zeros(2), "w": LAYOUTS[layout](rows)[shown]}
    with pytest.raises(ptfmt.CorruptError, match=r"'w'.*CRC.*partly overwritten"):
        ptfmt.load_into(target, data)
    ptfmt.load_into(target, data, verify=False)
    assert np.count_nonzero(target["w"] != values[shown]) <= 1


@pytest.mark.parametrize("rows", ROWS[::3])
def test_an_overflow_raises(rows):
    values = np.ones((rows, 100), np.float32)
    values[-1, -2:] = np.inf, 1e-30
    target = {"w": np.zeros(values.shape, np.float16)}
    ptfmt.load_into(target, saved({"w": values}))
    assert np.array_equal(target["w"], values.astype(np.float16))
    values[-1, -1] = 1e5
    with pytest.raises(ptfmt.UnsupportedError, match=r"float16: 1 in 'w'.*partly overwritten"):
        ptfmt.load_into(target, saved({"w": values}))


@pytest.mark.parametrize("rows", ROWS[::3])
@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T, lambda a: a[1:]])
def test_memory_with_two_names_must_have_one_value(rows, view):
    values, memory = numbers(rows), np.zeros((rows, 100), np.float32)
    target, copy = {"a": memory, "b": view(memory)}, view(values).copy()
    ptfmt.load_into(target, saved({"a": values, "b": copy}))
    assert np.array_equal(memory, values)
    copy[-1, -1] = -1
    with pytest.raises(ptfmt.UnsupportedError, match="'a', 'b' share memory"):
        ptfmt.load_into(target, saved({"a": values, "b": copy}))


def test_one_name_fills_tied_weights_and_tied_weights_fill_two():
    values, memory = numbers(3), np.zeros((3, 100), np.float32)
    assert ptfmt.load_into({"a": memory, "b": memory[:]}, saved({"b": values})) == ([], [])
    target = {"a": np.zeros_like(values), "b": np.zeros_like(values)}
    ptfmt.load_into(target, saved({"a": values, "b": values}))
    assert all(np.array_equal(array, values) for array in (memory, *target.values()))


def test_an_unfinished_skeleton_is_refused(tmp_path):
    ptfmt.create({"w": ptfmt.empty(2, "float64")}, tmp_path / "a.pt")
    with pytest.raises(ptfmt.NoDataError, match="'w'"):
        ptfmt.load_into({"w": np.ones(2)}, tmp_path / "a.pt")


@pytest.mark.torch
@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
@pytest.mark.parametrize("held", ["float32", "bfloat16", "float16"])
def test_a_module_gets_what_load_state_dict_gives_it(torch, stored, held):
    source = tied_model(torch, getattr(torch, stored))
    source[1].num_batches_tracked += 5
    ours, theirs = (tied_model(torch, getattr(torch, held)) for _ in range(2))
    addresses = [t.data_ptr() for t in ours.parameters()]
    ptfmt.load_into({"model": ours}, torch_saved(torch, {"model": source.state_dict(), "step": 1}))
    theirs.load_state_dict(source.state_dict())
    assert torch_saved(torch, ours.state_dict()) == torch_saved(torch, theirs.state_dict())
    assert [t.data_ptr() for t in ours.parameters()] == addresses
    assert all(t.requires_grad and t.untyped_storage().resizable() for t in ours.parameters())


@pytest.mark.torch
@pytest.mark.parametrize("how", ["legacy", "module", "distributed", "live"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_torch_wrote(torch, tmp_path, how):
    model, fresh = tied_model(torch), tied_model(torch)
    source = state = model.state_dict()
    if how == "legacy":
        source = torch_saved(torch, state, _use_new_zipfile_serialization=False)
    elif how == "module":
        source = torch_saved(torch, model)
    elif how == "distributed":
        import torch.distributed.checkpoint as dcp

        dcp.save(state, checkpoint_id=(source := tmp_path), no_dist=True)
    ptfmt.load_into(fresh, source, state_dict=how == "module")
    assert torch_saved(torch, fresh.state_dict()) == torch_saved(torch, state)


@pytest.mark.torch
@given(st.data())
def test_any_view_gets_the_values_of_any_other(torch, data):
    shape = data.draw(st.lists(st.integers(0, 4), max_size=3))
    dtype = data.draw(st.sampled_from([torch.complex64, *dense_dtypes(torch)]))

    def view(seed):
        order = data.draw(st.permutations(range(len(shape))))
        step = data.draw(st.integers(1, 2))
        base = random_tensor(torch, [shape[axis] * step for axis in order], dtype, seed)
        made = base[(slice(None, None, step),) * len(shape)].permute(np.argsort(order).tolist())
        return made.conj() if dtype is torch.complex64 and data.draw(st.booleans()) else made

    def bits(tensor):
        flat = torch.empty(tensor.numel(), dtype=dtype)
        flat.view(shape).copy_(tensor)
        return flat.view(torch.uint8).tolist()

    source, target = view(1), view(2)
    ptfmt.load_into(target, torch_saved(torch, source))
    assert bits(target) == bits(source)


@pytest.mark.torch
def test_autograd_sees_the_change(torch):
    weight = torch.nn.Parameter(torch.ones(2))
    loss = (weight * weight).sum()
    ptfmt.load_into([weight.detach()], [torch.zeros(2)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.torch
def test_inference_tensors_and_attributes(torch):
    with torch.inference_mode():
        target = {"gaps": torch.zeros(4)[::2], "plain": torch.zeros(2)}
    source = {"gaps": torch.ones(2), "plain": torch.ones(2)}
    target["plain"].scale, source["plain"].scale = torch.zeros(2), torch.ones(2)
    ptfmt.load_into(target, torch_saved(torch, source))
    assert all(t.tolist() == [1, 1] for t in (*target.values(), target["plain"].scale))


@pytest.mark.torch
def test_a_checkpointable_tensor_gets_its_shards(torch):
    whole, buffer = torch.arange(12.0).view(4, 3), torch.full((3, 3), -1.0)
    buffer.global_shape, buffer.global_offsets = whole.shape, ((3, 0), (1, 0))
    buffer.local_offsets, buffer.local_sizes = ((0, 0), (2, 0)), ((1, 3), (1, 3))
    ptfmt.load_into({"w": buffer}, torch_saved(torch, {"w": whole}))
    assert buffer[:, 0].tolist() == [9, -1, 3]


@pytest.mark.torch
def test_a_tensor_on_another_device_is_filled_a_piece_at_a_time(torch, monkeypatch):
    """torch's own lazy device stands in for a GPU: its tensors have no address in the host."""
    from torch._lazy import ts_backend

    ts_backend.init()
    source = {"big": torch.from_numpy(numbers(ROWS[-1])), "small": torch.arange(5.0)}
    source |= {"rounded": torch.rand(3, 2), "tied": source["small"].clone()}
    target = {name: torch.zeros_like(t, device="lazy") for name, t in source.items()}
    target |= {"rounded": target["rounded"].bfloat16(), "tied": target["small"]}
    data, copied, copy = torch_saved(torch, source), [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda a, b: copied.append(b.nbytes) or copy(a, b))
    ptfmt.load_into(target, data)
    assert all(torch.equal(t.cpu(), source[name].to(t.dtype)) for name, t in target.items())
    assert {t.device.type for t in target.values()} == {"lazy"}
    assert max(copied) <= SPAN < source["big"].nbytes

    def fail(target, source):
        raise RuntimeError("CUDA error: device-side assert\nand much advice")

    monkeypatch.setattr(torch.Tensor, "copy_", fail)
    with pytest.raises(ptfmt.UnsupportedError, match=r"'(small|big)': torch raised.*partly over"):
        ptfmt.load_into(target, data)


@pytest.mark.torch
def test_what_torch_cannot_have_filled(torch):
    class Counting(torch.nn.Linear):
        def get_extra_state(self):
            return 1

    def copying(module, state, prefix, metadata):
        state["weight"] = state["weight"].clone()

    hooked, freed = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    hooked.register_state_dict_post_hook(copying)
    freed.weight.untyped_storage().resize_(0)
    data = torch_saved(torch, torch.nn.Linear(2, 2).state_dict())
    for target, message in [
        (torch.nn.Linear(2, 2, device="meta"), "'weight'.*to_empty"),
        (torch.nn.LazyLinear(2), "'weight'.*run the module once"),
        (freed, "'weight'.*freed"),
        (hooked, "'weight', which only its own code"),
        (Counting(2, 2), "'_extra_state', which only its own code"),
        ({"weight": torch.eye(2).to_sparse()}, "'weight'.*sparse"),
        (torch.optim.SGD(hooked.parameters()), r"pass its \.state_dict\(\)"),
    ]:
        with pytest.raises(ptfmt.Error, match=message):
            ptfmt.load_into(target, io.BytesIO(data))


@pytest.mark.torch
def test_the_advice_for_a_wrapped_model_and_a_new_optimizer(torch):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(ptfmt.UnsupportedError, match="pass the target's 'module'"):
        ptfmt.load_into(torch.nn.DataParallel(model), model.state_dict())
    trained, new = (torch.optim.Adam(model.parameters()) for _ in range(2))
    model(torch.ones(2)).sum().backward()
    trained.step()
    with pytest.raises(ptfmt.UnsupportedError, match=r"no moments.*load_state_dict"):
        ptfmt.load_into(new.state_dict(), trained.state_dict())
