"""Each lazy function by itself, against numpy."""

import pickle

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy
from tests.support.arrays import arange, repeated, same
from tests.support.saving import saved, saved_at

A = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
B = np.linspace(-1, 1, 4, dtype=np.float32)

CALLS = {
    "index": (lambda a, b: lazy.index(a, np.s_[1, ::-1, None, 1::2]), A[1, ::-1, None, 1::2]),
    "element": (lambda a, b: lazy.index(a, (1, 2, 3)), A[1, 2, 3]),
    "nothing": (lambda a, b: lazy.index(a, np.s_[:, 3:]), A[:, 3:]),
    "transpose": (lambda a, b: lazy.transpose(a), A.T),
    "axes": (lambda a, b: lazy.transpose(a, (1, -1, 0)), A.transpose(1, 2, 0)),
    "reshape": (lambda a, b: lazy.reshape(lazy.transpose(a), (-1, 8)), A.T.reshape(3, 8)),
    "astype": (lambda a, b: lazy.astype(a, "int16"), A.astype(np.int16)),
    "concatenate": (lambda a, b: lazy.concatenate([a, a], -1), np.concatenate([A, A], -1)),
    "elementwise": (lambda a, b: lazy.elementwise(np.add, a, b), A + B),
    "number": (lambda a, b: lazy.elementwise(np.greater, 3, a), A < 3),
    "function": (lambda a, b: lazy.from_function(A.__getitem__, A.shape, "float32"), A),
    "array": (lambda a, b: lazy.from_array(A.T), A.T),
}


@pytest.fixture
def ck(tmp_path):
    ptfmt.save({"a": A, "b": B}, tmp_path / "source.pt")
    with ptfmt.open(tmp_path / "source.pt") as checkpoint:
        yield checkpoint


@pytest.mark.parametrize("name", CALLS)
def test_the_values_are_numpys(ck, tmp_path, name):
    make, expected = CALLS[name]
    t = make(ck["a"], ck["b"])
    assert type(t) is ptfmt.Tensor
    np.testing.assert_array_equal(t.numpy(), expected, strict=True)
    ptfmt.save({"t": t}, tmp_path / "out.pt")
    np.testing.assert_array_equal(ptfmt.load(tmp_path / "out.pt")["t"], expected, strict=True)


def never(*arguments):
    raise AssertionError("nothing should be computed")


REFUSALS = {
    "cannot be reshaped": lambda a, b: lazy.reshape(a, (5, -1)),
    "cannot be reshaped to": lambda a, b: lazy.reshape(a, (-1, -1, 24)),
    "axes once": lambda a, b: lazy.transpose(a, (0, 0, 1)),
    "has no axis 3": lambda a, b: lazy.transpose(a, (0, 1, 3)),
    "has no axis -4": lambda a, b: lazy.concatenate([a, a], -4),
    "along axis 0": lambda a, b: lazy.concatenate([a, b]),
    "lazy.astype first": lambda a, b: lazy.concatenate([a, A.astype("f8")]),
    "no tensors": lambda a, b: lazy.concatenate([]),
    "a list of tensors": lambda a, b: lazy.concatenate(a),
    "do not broadcast": lambda a, b: lazy.elementwise(never, a, B[:3]),
    "at least one tensor": lambda a, b: lazy.elementwise(never, 1, 2),
    "cannot take these": lambda a, b: lazy.elementwise(np.bitwise_and, a, b),
    "must be a function": lambda a, b: lazy.elementwise(a, b),
    "concatenate slices": lambda a, b: lazy.index(a, [0, 1]),
    "not an index": lambda a, b: lazy.index(a, np.s_[::0]),
    "only bits": lambda a, b: lazy.astype(a, "bits8"),
    "needs a scale": lambda a, b: lazy.astype(a, "qint8"),
    "not a dtype": lambda a, b: lazy.astype(a, "double precision"),
    "a dense tensor": lambda a, b: lazy.transpose([[1, 2]]),
    "0 or more": lambda a, b: lazy.from_function(never, (2, -1), "int8"),
    "shape, dtype and slicing": lambda a, b: lazy.from_array([1, 2]),
    "meta": lambda a, b: lazy.concatenate([b, ptfmt.empty(4, "float32", device="meta")]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_raises_when_the_tensor_is_made(ck, message):
    with pytest.raises(ptfmt.Error, match=message):
        REFUSALS[message](ck["a"], ck["b"])


def test_four_stored_bytes_do_not_become_terabytes():
    huge = ptfmt.open(saved({"w": repeated(7, 2**20, 2**20)}))["w"]
    with pytest.raises(ptfmt.LimitError):
        lazy.astype(huge, "int8")
    assert lazy.index(huge, np.s_[5, :3]).numpy().tolist() == [7, 7, 7]


class Boom(Exception):
    def __init__(self, code, detail):
        super().__init__(f"{code} {detail}")
        self.code = code


@pytest.mark.parametrize("rows", [2, 3000])
@pytest.mark.parametrize("error", [Boom(1, "x"), KeyError("k"), ValueError("v"), OSError(5, "io")])
def test_an_exception_names_the_tensor_and_the_old_file_stays(tmp_path, rows, error):
    def fail(block):
        raise error

    path = saved_at(tmp_path / "out.pt", {"old": B})
    before = path.read_bytes()
    bad = lazy.transpose(lazy.elementwise(fail, np.ones((rows, 1000), np.float32)))
    with pytest.raises(type(error), match=r"tensor 'model\.w'.*raised") as caught:
        ptfmt.save({"fine": A, "model": {"w": bad}}, path)
    assert isinstance(caught.value, ptfmt.Error) and caught.value.__cause__ is error
    with pytest.raises(type(error), match="tensor 'w'"), ptfmt.Writer(path) as writer:
        writer["w"] = bad
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    if not isinstance(error, Boom):
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("target", ["out.pt", "out.safetensors", "out.npz"])
def test_an_exception_names_the_result_and_not_its_operand(ck, tmp_path, target):
    tree = {"result": lazy.elementwise(lambda block: 1 // 0, ck["a"])}
    with pytest.raises(ZeroDivisionError, match="tensor 'result'"):
        ptfmt.convert(tree, tmp_path / target)
    assert not (tmp_path / target).exists()


@pytest.mark.parametrize(
    ("block", "message"), [(B[:1], "shape"), (B.astype("f8"), "float64"), (None, "None")]
)
def test_a_wrong_block_is_an_error(block, message):
    with pytest.raises(ptfmt.UnsupportedError, match=f"tensor 'w'.*{message}"):
        saved({"w": lazy.from_function(lambda slices: block, 4, "float32")})


def test_a_function_may_change_its_blocks():
    def add(a, b):
        a += b
        return a

    values = A.copy()
    twice = lazy.elementwise(add, values, values)
    assert same(lazy.elementwise(add, twice, twice), 4 * A) and same(values, A)


def test_packed_dtypes_move_as_bits():
    bits = np.arange(6, dtype=np.uint8)
    t = ptfmt.Tensor.from_storage(ptfmt.Storage.from_array(bits), "float4_e2m1fn_x2", (2, 3))
    made = lazy.elementwise(np.invert, lazy.concatenate([lazy.transpose(t)] * 2))
    assert made.torch_dtype == "float4_e2m1fn_x2"
    assert same(made.raw(), ~np.concatenate([bits.reshape(2, 3).T] * 2))


def test_the_first_operand_gives_the_device_and_being_a_parameter():
    t = ptfmt.tensor(A, device="cuda:1", parameter=True, requires_grad=True)
    found = ptfmt.open(saved([lazy.elementwise(np.add, 1, t, A), lazy.astype(t, "int8")])).tree
    assert [(x.device, x.is_parameter, x.requires_grad) for x in found] == [
        ("cuda:1", True, True),
        ("cuda:1", True, False),
    ]
    meta = lazy.transpose(ptfmt.empty((2, 3), "int8", device="meta"))
    assert (meta.device, meta.shape) == ("meta", (3, 2))


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("nothing", "function")])
def test_the_same_call_on_tied_operands_is_tied(name):
    tied = ptfmt.open(saved({"a": A, "same": A[...], "other": A.copy(), "b": B}))
    made = {key: CALLS[name][0](tied[key], tied["b"]) for key in ("a", "same", "other")}
    found = ptfmt.open(saved(made))
    assert found["a"].file_offset == found["same"].file_offset
    assert (found["a"].file_offset == found["other"].file_offset) == (name == "array")


def test_only_functions_that_must_agree_are_tied(ck):
    def times(factor):
        return lambda block: block * np.float32(factor)

    made = [lazy.elementwise(lambda block: -block, ck["b"]) for _ in range(2)]
    made += [lazy.elementwise(times(n), ck["b"]) for n in (2, 3)]
    made += [lazy.elementwise(np.copysign, ck["b"], zero) for zero in (0.0, -0.0)]
    found = ptfmt.open(saved(made)).tree
    assert len({t.file_offset for t in found}) == 5
    assert same(np.stack(found), np.stack([-B, -B, 2 * B, 3 * B, abs(B), -abs(B)]))


def test_a_loops_variable_as_an_operand(ck):
    scaled = [lazy.elementwise(lambda x, scale: x * scale, ck["b"], n) for n in (1, 2, 3)]
    assert same(np.stack(ptfmt.load(saved(scaled))), np.stack([B, 2 * B, 3 * B]))


def zeros(slices):
    return np.zeros(4)[slices]


class Foreign:
    shape, dtype = B.shape, B.dtype

    def __getitem__(self, slices):
        return B[slices]


@pytest.mark.parametrize("pickled", [False, True])
def test_what_is_made_from_nothing_is_tied_only_to_itself(pickled):
    first, second = (lazy.from_function(zeros, 4, "float64") for _ in range(2))
    array = Foreign()
    made = [lazy.astype(t, "float32") for t in (first, first, second)]
    made += [first, second, *map(lazy.from_array, (array, array, Foreign()))]
    if pickled:
        made = pickle.loads(pickle.dumps(made))
    offsets = [t.file_offset for t in ptfmt.open(saved(made)).tree]
    assert [offsets.index(offset) for offset in offsets] == [0, 0, 2, 3, 4, 5, 5, 7]


def test_ties_hold_between_a_writers_entries(tmp_path):
    tied = ptfmt.open(saved_at(tmp_path / "in.pt", {"a": A, "same": A[...], "other": -A}))
    with tied, ptfmt.Writer(tmp_path / "out.pt") as writer:
        for name, t in tied.items():
            writer[name] = lazy.transpose(lazy.astype(t, "float16"))
    with ptfmt.open(tmp_path / "out.pt") as found:
        assert found["a"].file_offset == found["same"].file_offset
        assert same(found["other"], -A.T.astype(np.float16))


def test_a_partly_filled_skeleton_as_an_operand(tmp_path):
    values = arange(6, 4)
    ptfmt.create({"w": ptfmt.empty((6, 4), "float32")}, tmp_path / "s.pt")
    with ptfmt.open(tmp_path / "s.pt", "r+") as skeleton:
        t = lazy.transpose(lazy.elementwise(np.negative, skeleton["w"]))
        skeleton["w"][:, :3] = values[:, :3]
        assert t.is_filled(np.s_[:3]) and not t.is_filled(3) and not t.is_filled()
        assert same(t[:3], -values.T[:3])
        assert same(ptfmt.load(saved(lazy.index(t, np.s_[:3]))), -values.T[:3])
        for way in t.numpy, lambda: saved(t):
            with pytest.raises(ptfmt.NoDataError):
                way()
        skeleton["w"][:, 3] = values[:, 3]
        assert same(ptfmt.load(saved(t)), -values.T)


@pytest.mark.parametrize("max_read", [1 << 8, 1 << 20])
def test_filling_a_tensor_from_itself(tmp_path, monkeypatch, max_read):
    monkeypatch.setattr("ptfmt._filling.assignment._MAX_READ", max_read)
    values = arange(40, 40)
    ptfmt.create({"w": ptfmt.empty((40, 40), "float32")}, tmp_path / "s.pt")
    with ptfmt.open(tmp_path / "s.pt", "r+") as skeleton:
        skeleton["w"] = values
        skeleton["w"] = lazy.transpose(skeleton["w"])
        assert same(skeleton["w"], values.T)


@pytest.mark.needs("dask")
def test_a_dask_array():
    import dask.array

    t = lazy.from_array(dask.array.from_array(A, chunks=2) + 1)
    assert same(t[:, ::-2], A[:, ::-2] + 1) and same(ptfmt.load(saved(t)), A + 1)
