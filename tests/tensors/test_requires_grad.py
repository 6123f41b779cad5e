"""torch cannot load every tensor that it saves with requires_grad. What ptfmt saves, it can."""

import io

import numpy as np
import pytest

import ptfmt
from ptfmt import lazy

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]

FLOAT8 = [f"float8_{form}" for form in ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]]
DTYPES = ["float32", "bfloat16", *FLOAT8, "float4_e2m1fn_x2", "complex32", "complex64"]
CSR = [0, 1, 2], [0, 1]
KINDS = {
    "dense": lambda values: values,
    "attributes": lambda values: described(values, attrs={"lr": 1}),
    "subclass": lambda values: described(values, subclass=f"{__name__}.Marked"),
    "coo": lambda values: ptfmt.SparseTensor([[0, 1]], values, (2,)),
    "csr": lambda values: ptfmt.SparseTensor(CSR, values, (2, 2), "sparse_csr"),
    "jagged": lambda values: ptfmt.JaggedTensor(values, [0, 1, 2]),
    "nested": lambda values: ptfmt.NestedTensor(values, [[2]], [[1]], [0]),
}


def described(tensor, attrs=(), subclass=None):
    tensor.attrs.update(attrs)
    tensor.subclass = subclass
    return tensor


def bits(dtype):
    return np.arange(2 * ptfmt.DType(dtype).itemsize, dtype=np.uint8)


def pair(dtype):
    return ptfmt.Tensor.from_storage(ptfmt.Storage.from_array(bits(dtype), typed=False), dtype, [2])


@pytest.fixture
def load(torch):
    marked = type("Marked", (torch.Tensor,), {"__module__": __name__})

    def load(source):
        with torch.serialization.safe_globals([marked]):
            return torch.load(source, map_location="cpu", weights_only=True)

    return load


@pytest.mark.parametrize("is_parameter", [False, True], ids=["plain", "parameter"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_loads_what_is_saved(dtype, kind, is_parameter, load, tmp_path):
    tensor, path = KINDS[kind](pair(dtype)), tmp_path / "w.pt"
    tensor.requires_grad, tensor.is_parameter = True, is_parameter
    if "complex" in dtype and kind in ("csr", "nested") and not is_parameter:
        with pytest.raises(ptfmt.UnsupportedError, match="requires_grad to False"):
            ptfmt.save({"w": tensor}, path)
        assert not path.exists()
        return
    ptfmt.save({"w": tensor}, path, allow_globals=[f"{__name__}.Marked"])
    loaded = load(path)["w"]
    assert loaded.requires_grad and str(loaded.dtype) == f"torch.{dtype}"
    assert ptfmt.check(path).ok == (kind != "subclass")
    with ptfmt.open(path) as checkpoint:
        assert checkpoint["w"].requires_grad and checkpoint["w"].is_parameter == is_parameter


def by_writer(tree, path):
    with ptfmt.Writer(path) as writer:
        for name, value in tree.items():
            writer[name] = value


def by_skeleton(tree, path):
    ptfmt.create(tree, path)
    ptfmt.finalize(path)


@pytest.mark.parametrize("write", [ptfmt.save, by_writer, by_skeleton, ptfmt.convert])
@pytest.mark.parametrize("origin", ["torch", "file", "lazy", "cuda"])
def test_every_writer_keeps_the_flag_and_the_values(write, origin, torch, load, tmp_path):
    expected = torch.tensor([0.5, -3.0]).to(torch.float8_e4m3fn).requires_grad_()
    torch.save({"w": expected}, tmp_path / "source.pt")
    wide = np.float32([0.5, -3.0])
    with ptfmt.open(tmp_path / "source.pt") as source:
        tensor = {
            "torch": expected,
            "file": source["w"],
            "lazy": lazy.astype(ptfmt.tensor(wide, requires_grad=True), expected.dtype),
            "cuda": ptfmt.tensor(source["w"].numpy(), device="cuda:0", requires_grad=True),
        }[origin]
        write({"w": tensor}, tmp_path / "out.pt")
    loaded = load(tmp_path / "out.pt")["w"]
    assert loaded.requires_grad and loaded.is_leaf and loaded.dtype == expected.dtype
    assert loaded.float().tolist() == wide.tolist()


def test_the_values_of_a_sparse_tensor_may_be_an_array(load, tmp_path):
    values = np.array([1, 2], ptfmt.DType("float8_e5m2").numpy)
    ptfmt.save(ptfmt.SparseTensor([[0, 1]], values, (2,), requires_grad=True), tmp_path / "w.pt")
    loaded = load(tmp_path / "w.pt")
    assert loaded.requires_grad and loaded._values().float().tolist() == [1, 2]


def test_views_still_share_their_storage(torch, load, tmp_path):
    base = torch.zeros(4, dtype=torch.float8_e5m2)
    ptfmt.save([base, base[1:].requires_grad_()], tmp_path / "w.pt")
    whole, part = load(tmp_path / "w.pt")
    assert part.data_ptr() == whole.data_ptr() + 1
    assert (whole.requires_grad, part.requires_grad) == (False, True)


def test_repack_mends_what_torch_wrote(cli, torch, load):
    torch.save({"w": torch.ones(2).to(torch.float8_e4m3fn).requires_grad_()}, "own.pt")
    assert "requires grad" in cli("check", "own.pt", status=1).out
    cli("repack", "own.pt", "mended.pt")
    assert load("mended.pt")["w"].requires_grad


@pytest.mark.parametrize("kind", ["dense", "parameter", "meta", "coo", "csr", "jagged", "nested"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_check_agrees_with_torch_on_its_own_files(dtype, kind, torch, load):
    values = torch.from_numpy(bits(dtype)).view(getattr(torch, dtype))
    nesting = torch.tensor([[2]]), torch.tensor([[1]]), torch.tensor([0])
    tensor = {
        "dense": lambda: values,
        "parameter": lambda: torch.nn.Parameter(values),
        "meta": lambda: torch.empty_like(values, device="meta"),
        "coo": lambda: torch.sparse_coo_tensor([[0, 1]], values, (2,)),
        "csr": lambda: torch.sparse_csr_tensor(*CSR, values, (2, 2)),
        "jagged": lambda: torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 1, 2])),
        "nested": lambda: torch._nested_view_from_buffer(values, *nesting).detach(),
    }[kind]()
    saved = io.BytesIO()
    torch.save(tensor.requires_grad_(), saved)
    try:
        loads = load(io.BytesIO(saved.getvalue())) is not None
    except RuntimeError:
        loads = False
    assert ptfmt.check(saved.getvalue()).ok == loads
