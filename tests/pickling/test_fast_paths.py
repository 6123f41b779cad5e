"""Each fast path gives what the plain path gives."""

import io
import pickle
import struct
import zipfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import ptfmt
from ptfmt._pickling.read import unpickler
from ptfmt._pickling.read.machine import Machine
from ptfmt._pickling.write import emitter
from tests.support.archives import edit_pickle, zipped
from tests.support.arrays import random_array
from tests.support.marks import slow_unless
from tests.support.opcodes import legacy, records_of
from tests.support.saving import saved
from tests.support.strategies import FULL_MEMO

kinds = st.tuples(
    st.lists(st.sampled_from([0, 1, 2, 3]), max_size=5),
    st.sampled_from(["float32", "float32", "bfloat16", "float8_e5m2"]),
    st.sampled_from(["cpu", "cpu", "cuda:0"]),
    st.booleans(),
)


def tensors_of(specs):
    return [
        ptfmt.tensor(random_array(shape, name, seed), device=device, requires_grad=flag)
        for seed, (shape, name, device, flag) in enumerate(specs * 3)
    ]


@st.composite
def states(draw):
    tensors = tensors_of(draw(st.lists(kinds, min_size=2, max_size=5)))
    names = [f"{draw(st.text(max_size=3))}r{n}" for n in range(len(tensors))]
    again = [names[-1], tensors[-2], ptfmt.Tensor.from_storage(tensors[-1].storage, "uint8", 0)]
    for tensor in draw(st.lists(st.sampled_from(tensors), max_size=3)):
        tensor.is_parameter = True
    members = [draw(st.sampled_from([t, t, t, {"step": t}, (t, 1)])) for t in tensors]
    table = dict(zip(names, members, strict=True)) if draw(st.booleans()) else members
    return [FULL_MEMO, table, again[: draw(st.integers(0, 2))]]


def outcome(file):
    """All that can be seen of a file: saving it again shows values, flags and sharing."""
    opcodes, account = [], Machine.account
    with mock.patch.object(Machine, "account", lambda m: opcodes.append(m.opcodes) or account(m)):
        try:
            ck = ptfmt.open(file)
            return saved(ck.tree, allow_globals=ck.foreign_globals, skip_data=True), sum(opcodes)
        except ptfmt.Error as error:
            return type(error), str(error)


def plain_outcome(file):
    with mock.patch.object(unpickler, "add_fast_paths"):
        return outcome(file)


def test_the_fast_paths_are_taken():
    state = {f"w{n}": np.ones((n % 3 + 1,) * (n % 5), np.float32) for n in range(3000)}
    with mock.patch.object(emitter, "storage_class", wraps=emitter.storage_class) as slow:
        file = saved(state)
    assert 0 < slow.call_count < 50
    with mock.patch("ptfmt._pickling.globals.tensors.check_fits") as slow:
        assert len(ptfmt.open(file)) == 3000
    assert 0 < slow.call_count < 50


@pytest.mark.parametrize(
    "wrap", [lambda a: ptfmt.tensor(a, parameter=True), lambda a: {"lr": 0.1, "exp_avg": a}]
)
def test_tensors_between_other_values_take_the_fast_path(wrap):
    file = saved({n: wrap(np.ones(n % 7)) for n in range(1000)})
    with mock.patch("ptfmt._pickling.globals.tensors.check_fits") as slow:
        assert len(ptfmt.open(file)) == 1000
    assert 0 < slow.call_count < 50


def test_bytes_that_only_look_like_tensors_or_puts():
    arrays = [np.ones(n % 3 + 1, np.uint8) for n in range(20)]
    opcodes = zipfile.ZipFile(io.BytesIO(saved([FULL_MEMO, arrays]))).read("archive/data.pkl")
    # In these, the byte 'r' comes before the index of a memo entry that is about due.
    offsets = [ord("r") | index << 8 | 1 << 40 for index in range(300, 1500, 7)]
    views = [ptfmt.Tensor.from_storage(ptfmt.Storage.empty(0), "uint8", 0, 1, n) for n in offsets]
    names = ["latin1", "r", "é", "éé", "x" * 114, "x" * 300, "a\0r\x90\x01\0\0", "rr"]
    named = {name: np.ones(2) for name in ["one", "two", *names, "end"]}
    file = saved([FULL_MEMO, arrays, "mark", views, named])
    inside = b"B" + struct.pack("<I", len(opcodes)) + opcodes
    for variant in (file, edit_pickle(file, lambda p: p.replace(b"X\4\0\0\0mark", inside))):
        assert outcome(variant) == plain_outcome(variant)
        *_, found, table = ptfmt.open(variant).tree
        assert [view.storage_offset for view in found] == offsets
        assert list(table) == list(named)


@pytest.mark.slow
@given(states())
def test_templates(state):
    with mock.patch.object(emitter, "_is_plain", return_value=False):
        plain = saved(state)
    assert saved(state) == plain


@given(states())
def test_runs(state):
    file = saved(state)
    assert outcome(file) == plain_outcome(file)
    assert saved(ptfmt.open(file).tree) == file


@given(states(), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1))
@example([FULL_MEMO, tensors_of([([2], "float32", "cpu", False)] * 3)], [(9, 0)])
def test_runs_with_damage(state, changes):
    file = saved(state)
    for back, byte in changes[:6]:
        damaged = edit_pickle(file, lambda p, n=back + 2, b=byte: p[:-n] + bytes([b]) + p[1 - n :])
        assert outcome(damaged) == plain_outcome(damaged)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("dtype", ["float32", "float8_e5m2"])
def test_every_memo_entry_of_a_run(device, dtype):
    tensors = tensors_of([([2, 3], dtype, device, True), ([], dtype, device, False)])
    file = saved([FULL_MEMO, {f"w{n}": tensor for n, tensor in enumerate(tensors)}])
    last = struct.unpack("<I", zipfile.ZipFile(io.BytesIO(file)).read("archive/data.pkl")[-7:-3])[0]
    gets = b"".join(b"j" + struct.pack("<I", index) for index in range(last + 1))
    recalling = edit_pickle(file, lambda data: data[:-1] + b"(" + gets + b"e.")
    assert type(outcome(recalling)[0]) is bytes
    assert outcome(recalling) == plain_outcome(recalling)


@pytest.mark.parametrize("padding", [[], FULL_MEMO])
def test_every_memo_entry_of_parameters_and_of_names_from_the_memo(padding):
    def parameters():
        flags = enumerate([True, False, True, True, False, True])
        return {
            names[n]: ptfmt.tensor(np.ones(n % 3), parameter=n != 3, requires_grad=flag)
            for n, flag in flags
        }

    names = [f"w{n}" for n in range(6)]
    first = parameters()  # Padding before this gives its GETs four bytes.
    file = saved([padding, first, [str(n) + "?" for n in range(300)], parameters(), parameters()])
    last = struct.unpack("<I", zipfile.ZipFile(io.BytesIO(file)).read("archive/data.pkl")[-7:-3])[0]
    gets = b"".join(b"j" + struct.pack("<I", index) for index in range(last + 1))
    recalling = edit_pickle(file, lambda data: data[:-1] + b"(" + gets + b"e.")
    assert type(outcome(recalling)[0]) is bytes
    assert outcome(recalling) == plain_outcome(recalling)
    assert saved(ptfmt.open(file).tree) == file


WORDS = [f"word{n}" for n in range(1500)]
ODD_WORDS = ["", "a", "é", "\U0001f424", "latin1", "a\0b", "\ud800", "x" * 64, "x" * 65, "r\5\4"]
PLAIN_RUNS = {
    "words": lambda words: words,
    "vocabulary": lambda words: {w: (n - 700) * 99 for n, w in enumerate(words)},
    "small numbers": lambda words: {w: n % 300 for n, w in enumerate(words)},
    "versions": lambda words: {w: {"version": n % 256} for n, w in enumerate(words)},
    "numbers": lambda words: [
        [kind(n) for n in range(count)] + [words[600]]
        for kind in (float, int, lambda n: 256 + n, lambda n: -n - 1)
        for count in (15, 16, 17, 1001)
    ],
}


@pytest.mark.parametrize("kind", PLAIN_RUNS)
@pytest.mark.parametrize("odd", slow_unless(["a", "latin1"], ODD_WORDS), ids=ascii)
def test_runs_of_plain_values(kind, odd):
    value = [PLAIN_RUNS[kind]([*WORDS[:600], odd, *WORDS[600:]]), b"a", WORDS[700]]
    pickled = pickle.dumps(value, 2)
    file = zipped(records_of(pickled))
    assert ptfmt.load(file) == value
    assert ptfmt.load(legacy(pickled[:-1])) == value
    assert outcome(file) == plain_outcome(file)


@pytest.mark.slow
@pytest.mark.parametrize("kind", PLAIN_RUNS)
def test_runs_of_plain_values_are_taken_and_damage_ends_them(kind):
    pickled = pickle.dumps(PLAIN_RUNS[kind](WORDS), 2)
    with mock.patch.object(Machine, "account", autospec=True, side_effect=Machine.account) as spy:
        ptfmt.load(zipped(records_of(pickled)))
    assert spy.call_count < 7  # one for each burst of 1,024 opcodes or run of strings
    middle = len(pickled) // 2
    for at in range(middle, middle + 30):
        file = zipped(records_of(pickled[:at] + bytes([pickled[at] ^ 1]) + pickled[at + 1 :]))
        assert outcome(file) == plain_outcome(file)
