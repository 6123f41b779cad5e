import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfmt
from ptfmt import SparseTensor
from tests.support.arrays import ramp, repeated, same_bits
from tests.support.cases import case
from tests.support.marks import wide_addresses
from tests.support.memory import traced
from tests.support.saving import saved, torch_loaded, torch_saved
from tests.support.tensors import both_ways, opaque_call

# The matrices that spec/recipes/kinds.py gave torch.
PATTERN = np.array([[1, 0, 0, 2], [0, 0, 0, 0], [0, 3, 0, 0], [4, 0, 5, 6]], np.float32)
WIDE = np.concatenate([PATTERN, PATTERN[:, :2]], 1)
COMPRESSED = ["csr", "csc", "bsr", "bsc"]
DENSE = {
    **dict.fromkeys(["coo", "coo_hybrid", "coo_three_items", "coo_parameter"], PATTERN),
    **dict.fromkeys(["csr_int32", "csr_old_name", "csr_requires_grad"], PATTERN),
    **{f"coo_{name}": PATTERN.astype(name) for name in ("int64", "bool", "complex64")},
    **dict.fromkeys(["coo_empty", "csr_empty"], np.zeros((2, 3), np.float32)),
    "coo_rank_3": PATTERN.reshape(2, 2, 4),
    "coo_scalar": np.array(3, np.float32),
    "coo_uncoalesced": np.array([[0, 2], [0, 0], [0, 5]], np.float32),
    **dict.fromkeys(COMPRESSED, WIDE),
    **{f"{name}_batched": np.stack([WIDE, 0 - WIDE[::-1]]) for name in COMPRESSED},
    **{f"{name}_hybrid": np.stack([WIDE, 2 * WIDE], -1) for name in COMPRESSED},
}


@pytest.mark.parametrize("name", DENSE)
def test_to_dense(name):
    for sparse in both_ways(case(f"sparse/{name}")):
        assert same_bits(sparse.to_dense(), DENSE[name])


@pytest.mark.needs("scipy")
@pytest.mark.parametrize("name", ["coo", "coo_uncoalesced", "coo_bool", "csr_empty", *COMPRESSED])
def test_to_scipy(name):
    for sparse in both_ways(case(f"sparse/{name}")):
        matrix = sparse.to_scipy()
        assert matrix.format == name[:3].replace("bsc", "bsr")
        assert same_bits(matrix.toarray(), DENSE[name])
        assert not np.shares_memory(matrix.data, np.asarray(sparse.values))


@pytest.mark.needs("scipy")
@pytest.mark.parametrize("name", ["coo_hybrid", "coo_rank_3", "bsr_batched", "coo_bfloat16"])
def test_what_scipy_cannot_hold(name):
    with pytest.raises(ptfmt.UnsupportedError, match=r"scipy .*to_dense"):
        ptfmt.load(case(f"sparse/{name}"))["x"].to_scipy()


def test_to_scipy_without_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(ptfmt.UnsupportedError, match="pip install scipy"):
        ptfmt.load(case("sparse/coo"))["x"].to_scipy()


def test_attributes():
    with ptfmt.open(case("sparse/bsc_batched")) as ck:
        assert list(ck) == ["x"]
        x = ck["x"]
        assert (x.layout, x.shape, x.dtype) == ("sparse_bsc", (2, 4, 6), np.float32)
        assert x.compressed_indices is x.ccol_indices
        assert x.plain_indices is x.row_indices
        assert repr(x) == "<SparseTensor float32 (2, 4, 6), sparse_bsc, nnz 4>"
        with pytest.raises(ptfmt.UnsupportedError, match=r"tensor 'x'.*to_dense"):
            np.asarray(x)
    assert ptfmt.load(case("sparse/coo"))["x"].is_coalesced
    assert not ptfmt.load(case("sparse/coo_uncoalesced"))["x"].is_coalesced
    assert ptfmt.load(case("sparse/coo_parameter"))["x"].is_parameter
    assert ptfmt.load(case("sparse/csr_requires_grad"))["x"].requires_grad


def test_torchscript_spelling():
    """As `torch.jit.save` writes them: a number for the layout, then size and requires_grad."""
    rebuild, values = "torch._utils._rebuild_sparse_tensor", ramp(2)
    coo = opaque_call(rebuild, 1, (2, 2), True, np.array([[0, 1], [1, 0]]), values, {})
    csr = opaque_call(rebuild, 2, (2, 2), False, np.array([0, 1, 2]), np.array([1, 0]), values, {})
    loaded = ptfmt.load(saved([coo, csr]))
    assert [x.to_dense().tolist() for x in loaded] == [[[0, 1], [2, 0]]] * 2
    assert [x.requires_grad for x in loaded] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (([[0, 2]], ramp(2), [2]), {}, "holds 2"),
        (([[0, -1]], ramp(2), [2]), {}, "holds -1"),
        ((np.array([[2**63]], np.uint64), ramp(1), [2]), {}, "out of range"),
        (([[0.5, 1]], ramp(2), [2]), {}, "must be integers"),
        (([[0], [0, 1]], ramp(2), [2, 2]), {}, "even list"),
        (([0, 1], ramp(2), [2]), {}, "a row for each"),
        (([[0, 1]], ramp(3), [2]), {}, "values has the shape"),
        (([[0, 1]], [1.0, 2.0], [2]), {}, "expected a numpy array"),
        (([[0]], ramp(1), [-2]), {}, "holds -2"),
        (([[1, 0]], ramp(2), [2]), {"is_coalesced": True}, "not sorted"),
        (([[0, 0], [1, 1]], ramp(2), [2, 2]), {"is_coalesced": True}, "not sorted"),
        (([[0]], ramp(1, dtype="int32"), [2]), {"requires_grad": True}, "floats only"),
        (([[0]], ramp(1), [2], "strided"), {}, "not one of"),
        (([0, 1, 2], ramp(2), [2, 2], "csr"), {}, "takes the pair"),
        ((([0, 2], [1, 0]), ramp(2), [1, 2], "csr"), {}, "sorted and distinct in each row"),
        ((([0, 2], [1, 1]), ramp(2), [2, 1], "csc"), {}, "sorted and distinct in each column"),
        ((([1, 2], [0, 1]), ramp(2), [1, 2], "csr"), {}, "run from 1 to 2"),
        ((([0, 1], [2]), ramp(1), [2, 1], "csc"), {}, "2 rows"),
        ((([0, 1], [1]), ramp(1, 2, 2), [2, 2], "bsr"), {}, "1 block columns"),
        ((([0, 1], [0]), ramp(1, 2, 2), [2, 3], "bsr"), {}, "do not tile"),
        ((([0, 1], [0]), ramp(1, 0, 2), [2, 2], "bsr"), {}, "do not tile"),
        ((([0, 1], [0]), ramp(1), [2], "csr"), {}, "do not suit"),
        ((([[0, 1], [0, 0]], [[0], [0]]), ramp(2, 1), [2, 1, 1], "csr"), {}, "run from 0 to 0"),
    ],
)
def test_constructor_refuses(arguments, options, cause):
    with pytest.raises(ptfmt.Error, match=cause):
        SparseTensor(*arguments, **options)


@pytest.mark.parametrize("at", [0, 2**18 - 1, 2**18, 2**19])
def test_a_fault_is_found_in_any_block(at):
    offsets = np.ones(2**19 + 3, np.int64)
    offsets[0], offsets[at + 1] = 0, 2
    with pytest.raises(ptfmt.CorruptError, match="decrease, from 2 to 1"):
        SparseTensor((offsets, [0]), ramp(1), (len(offsets) - 1, 1), "csr")


def test_a_changed_part_is_checked_again():
    sparse = SparseTensor([[0, 1]], ramp(2), [2])
    sparse.indices[0, 0] = -1
    for use in (sparse.to_dense, lambda: saved({"x": sparse})):
        with pytest.raises(ptfmt.CorruptError, match="holds -1"):
            use()


def test_densifying_is_refused_before_it_allocates():
    sparse = ptfmt.load(saved(SparseTensor([[0]], ramp(1), [2**30 + 2**20])))
    with traced() as memory, pytest.raises(ptfmt.LimitError, match="expansion_bytes"):
        sparse.to_dense()
    assert memory.peak < 2**20


def test_the_limits_of_the_file_stay_with_the_tensor():
    tight = ptfmt.Limits(expansion_bytes=10, expansion_ratio=0)
    sparse = ptfmt.load(case("sparse/coo"), limits=tight)["x"]
    with pytest.raises(ptfmt.LimitError):
        sparse.to_dense()
    assert same_bits(sparse.to_dense(limits=ptfmt.Limits()), PATTERN)


@wide_addresses
def test_endless_indices_are_not_scanned():
    parts = repeated(0, 1, 2**40), repeated(1, 2**40, dtype="float32"), ptfmt.Size([2])
    spelled = opaque_call(
        "torch._utils._rebuild_sparse_tensor", ptfmt.TensorLayout("sparse_coo"), parts
    )
    with pytest.raises(ptfmt.LimitError, match=r"tensor 'x'.*repeated_bytes"):
        ptfmt.load(saved({"x": spelled}))


def test_a_dtype_with_no_zero_is_not_densified():
    sparse = SparseTensor([[0]], ptfmt.empty(1, "float8_e8m0fnu"), [2])
    with pytest.raises(ptfmt.UnsupportedError, match="no zero"):
        sparse.to_dense()


def sparse_from(torch, sparse):
    """The same tensor, through ptfmt's constructor."""
    if sparse.layout == torch.sparse_coo:
        parts = sparse._indices().numpy(), sparse._values().numpy(), sparse.shape
        return SparseTensor(*parts, is_coalesced=sparse.is_coalesced())
    by_row = sparse.layout in (torch.sparse_csr, torch.sparse_bsr)
    names = ("crow_indices", "col_indices") if by_row else ("ccol_indices", "row_indices")
    indices = [getattr(sparse, name)().numpy() for name in names]
    return SparseTensor(indices, sparse.values().numpy(), sparse.shape, str(sparse.layout))


def check_against(torch, theirs):
    dense, data = theirs.to_dense().numpy(), torch_saved(torch, {"x": theirs})
    for ours in both_ways(data):
        assert same_bits(ours.to_dense(), dense)
    ours = sparse_from(torch, theirs)
    assert same_bits(ours.to_dense(), dense)
    with torch.sparse.check_sparse_tensor_invariants():
        assert same_bits(torch_loaded(torch, ours).to_dense().numpy(), dense)


sizes = st.lists(st.integers(1, 3), max_size=2)
dtypes = st.sampled_from(["float32", "float64", "int8", "bool", "complex64"])


@pytest.mark.torch
@given(shape=sizes, dense=sizes, nnz=st.integers(0, 9), dtype=dtypes, coalesce=st.booleans())
def test_coo_against_torch(torch, shape, dense, nnz, dtype, coalesce):
    rng = np.random.default_rng(nnz)
    indices = np.array([rng.integers(0, size, nnz) for size in shape], int).reshape(len(shape), nnz)
    values = rng.integers(-100, 100, (nnz, *dense)).astype(dtype)
    theirs = torch.sparse_coo_tensor(*map(torch.from_numpy, (indices, values)), (*shape, *dense))
    ours = SparseTensor(indices, values, theirs.shape)
    assert saved(ours) == torch_saved(torch, theirs)
    check_against(torch, theirs.coalesce() if coalesce else theirs)


@pytest.mark.torch
@given(
    layout=st.sampled_from(COMPRESSED),
    batch=sizes,
    dense=sizes,
    grid=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    block=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    seed=st.integers(0, 99),
)
def test_compressed_against_torch(torch, layout, batch, dense, grid, block, seed):
    rng = np.random.default_rng(seed)
    block = block if layout.startswith("b") else (1, 1)
    stored = np.tile(rng.random(grid).ravel() < 0.5, (*batch, 1))
    mask = np.kron(rng.permuted(stored, axis=-1).reshape(*batch, *grid), np.ones(block))
    array = ramp(*mask.shape, *dense) * mask.reshape(*mask.shape, *[1] * len(dense))
    theirs = torch.from_numpy(array).to_sparse(
        layout=getattr(torch, f"sparse_{layout}"),
        blocksize=block if layout.startswith("b") else None,
        dense_dim=len(dense),
    )
    check_against(torch, theirs)


@pytest.mark.torch
def test_repeats_in_a_compressed_file_add_up_as_in_torch(torch):
    theirs = torch.sparse_csr_tensor([0, 3], [1, 0, 1], [1.0, 2.0, 4.0], (1, 2))
    assert same_bits(ptfmt.load(torch_saved(torch, theirs)).to_dense(), theirs.to_dense().numpy())


@pytest.mark.torch
@pytest.mark.parametrize(("layout", "indices"), [("coo", [[0], [1]]), ("csr", ([0, 1], [1]))])
def test_options_reach_torch(torch, layout, indices):
    def through_torch(values=None, **options):
        values = ramp(1) if values is None else values
        return torch_loaded(torch, SparseTensor(indices, values, (1, 2), layout, **options))

    assert not through_torch().requires_grad
    assert through_torch(requires_grad=True).requires_grad
    assert through_torch(ptfmt.tensor(ramp(1), requires_grad=True)).requires_grad
    assert through_torch(attrs={"role": "mask"}).role == "mask"
    parameter = through_torch(parameter=True, requires_grad=True)
    assert isinstance(parameter, torch.nn.Parameter)
    assert parameter.requires_grad
