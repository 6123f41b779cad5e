"""Long chains, many operands and large matrices, by counts of calls and bytes."""

import io
import pickle
from functools import partial

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.support.arrays import arange, same
from tests.support.costs import calls_in
from tests.support.memory import traced
from tests.support.saving import saved, saved_at

MiB = 1 << 20


def peak_of(work):
    with traced() as memory:
        work()
    return memory.peak


def test_a_chain_deeper_than_the_stack():
    values = arange(2, 3)
    t = step = ptfmt.open(saved({"w": values}))["w"]
    for _ in range(600):
        t = lazy.transpose(lazy.elementwise(np.add, lazy.transpose(t), lazy.transpose(step)))
    assert same(ptfmt.load(saved(pickle.loads(pickle.dumps(t)))), 601 * values)


def test_a_link_that_is_used_twice_is_computed_once():
    calls = []

    def subtract(a, b):
        calls.append(1)
        return a - b

    t = arange(5)
    for n in range(100):
        change = lazy.elementwise(subtract, np.full(5, n, np.float32), t, dtype="float32")
        t = lazy.elementwise(np.add, t, change)
    assert t.numpy().tolist() == [99] * 5 and len(calls) == 100


@pytest.mark.parametrize("form", ["chain", "flat"])
def test_a_hundred_operands_hold_few_blocks(form):
    steps = [lazy.from_array(np.ones(MiB // 4, np.float32))] * 100
    total = lazy.elementwise(lambda *blocks: sum(blocks), *steps)
    if form == "chain":
        total = steps[0]
        for step in steps[1:]:
            total = lazy.elementwise(np.add, step, total)
    assert peak_of(total.numpy) < 24 * MiB
    assert total[-3:].tolist() == [100] * 3


def test_a_row_of_thousands_asks_only_its_own_operand():
    asked = []

    def part(n):
        return lazy.from_function(
            lambda s: asked.append(n) or np.full((1, 2), n)[s], (1, 2), "int64"
        )

    t = lazy.concatenate(map(part, range(3000)))
    assert t[1234].tolist() == [1234, 1234] and asked == [1234]
    assert ptfmt.load(saved(t))[:, 0].tolist() == [*range(3000)]


class Counting(io.BytesIO):
    calls = nbytes = 0

    def readinto(self, buffer):
        self.calls += 1
        self.nbytes += len(buffer)
        return super().readinto(buffer)


def fill(t, path):
    ptfmt.create({"w": ptfmt.empty(t.shape, t.torch_dtype)}, path)
    with ptfmt.open(path, "r+") as skeleton:
        skeleton["w"] = t
    ptfmt.finalize(path)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["save", "cast", "fill", "out.safetensors", "out.npz"])
@pytest.mark.parametrize("shape", [(2000, 1500), (40000, 75)])
def test_transposing_reads_the_matrix_once_in_long_runs(tmp_path, monkeypatch, way, shape):
    # On threads, short runs may come out of order, and are then read once more for their CRC.
    monkeypatch.setattr("ptfmt._io.threads._MAX_THREADS", 1)
    monkeypatch.setattr("ptfmt._storage.gather._BLOCK", 2 * MiB)
    monkeypatch.setattr("ptfmt._filling.assignment._MAX_READ", 2 * MiB)
    values, target = arange(*shape), tmp_path / (way if "." in way else "out.pt")
    file = Counting(saved({"w": values.T if "." in way else values}))
    if "." in way:
        ptfmt.convert(file, target)
    else:
        t = lazy.transpose(ptfmt.open(file)["w"])
        if way == "fill":
            fill(t, target)
        else:
            saved_at(target, {"w": lazy.astype(t, "int32") if way == "cast" else t})
    passes = 2 if way == "fill" else 1  # A fill checks its source before it writes.
    assert file.nbytes < passes * values.nbytes + MiB and file.calls < 100
    assert np.array_equal(ptfmt.load(target)["w"], values.T)


def test_memory_does_not_grow_with_the_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("ptfmt._io.threads._MAX_THREADS", 1)
    monkeypatch.setattr("ptfmt._storage.gather._BLOCK", 4 * MiB)
    rows = np.arange(4096, dtype=np.float32)[:, None]
    matrix = lazy.elementwise(np.subtract, rows, 2 * rows.T)
    t = lazy.reshape(lazy.transpose(matrix), -1)
    assert peak_of(lambda: ptfmt.save({"w": t}, tmp_path / "out.pt")) < t.nbytes / 2
    with ptfmt.open(tmp_path / "out.pt") as found:
        assert same(found["w"][-4096:], rows[:, 0] - 2 * 4095)


def join_and_split(count):
    values = np.arange(4.0 * count)
    with ptfmt.open(saved(list(values.reshape(count, 4).copy()))) as ck:
        flat = lazy.concatenate(list(ck.values()))
        data = saved([lazy.index(flat, slice(4 * n, 4 * n + 4)) for n in range(count)])
    assert same(np.concatenate(ptfmt.load(data)), values)


def patch_rows(count, step):
    expected = np.zeros((count, 2))
    t = lazy.from_array(expected.copy())
    for number in range(count):
        at = number * step % count
        expected[at] = row = np.full((1, 2), number + 1.0)
        t = lazy.concatenate([lazy.index(t, slice(at)), row, lazy.index(t, slice(at + 1, None))])
    assert same(t.numpy(), expected)


def append_and_split(count):
    values = np.arange(2.0 * count).reshape(count, 1, 2)
    t = values[0]
    for row in values[1:]:
        t = lazy.concatenate([t, row])
    assert same(np.stack(list(t)), values[:, 0])


@pytest.mark.parametrize(
    "work",
    [join_and_split, append_and_split, *(partial(patch_rows, step=step) for step in (1, -1, 37))],
)
def test_joining_and_cutting_is_not_quadratic(work):
    assert calls_in(partial(work, 400)) < 6 * calls_in(partial(work, 100))


@pytest.mark.parametrize("index", [np.s_[:, 0], np.s_[:, :3], np.s_[::3, 1::2]])
@pytest.mark.parametrize("width", [4, 32])
@pytest.mark.parametrize("rule", ["cast", "add", "join"])
def test_a_strided_index_of_a_reshaped_tensor_is_read_in_long_runs(rule, width, index):
    values = np.arange(1 << 18, dtype=np.float32).reshape(512, 512)
    with ptfmt.open(saved(values)) as ck:
        made, expected = {
            "cast": (lazy.astype(ck[""], "float64"), values.astype(np.float64)),
            "add": (lazy.elementwise(np.add, ck[""], values[0]), values + values[0]),
            "join": (lazy.concatenate([ck[""], ck[""]], 1), np.hstack([values, values])),
        }[rule]
        picked = lazy.index(lazy.reshape(made, (-1, width)), index)
        assert calls_in(picked.numpy) < 5000
        assert same(picked.numpy(), expected.reshape(-1, width)[index])
