"""torch's tensors of every kind, for the tests of both directions."""

import math

from hypothesis import strategies as st

from ptfmt._dtypes import DTYPES

DENSE_NAMES = [n for n, d in DTYPES.items() if d.kind not in ("quantized", "placeholder")]


def dense_dtypes(torch):
    return [getattr(torch, name) for name in DENSE_NAMES if hasattr(torch, name)]


def random_tensor(torch, shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    count = math.prod(shape) * dtype.itemsize
    top = 2 if dtype is torch.bool else 256
    octets = torch.randint(top, (count,), dtype=torch.uint8, generator=generator)
    return torch.empty(0, dtype=dtype).set_(octets.untyped_storage(), 0, tuple(shape))


def _variant(draw, torch, base):
    """Another tensor on the storage of `base`."""
    tensor = base.detach()
    if tensor.ndim:
        tensor = tensor.permute(draw(st.permutations(range(tensor.ndim))))
        tensor = tensor[draw(st.integers(0, 2)) :: draw(st.integers(1, 2))]
    if draw(st.integers(0, 5)) == 0:
        tensor = tensor.expand(2, *tensor.shape)
    if tensor.is_complex() and draw(st.booleans()):
        tensor = tensor.conj()
    if tensor.dtype in (torch.float32, torch.complex64) and draw(st.booleans()):
        tensor = tensor._neg_view()
    grad = (tensor.is_floating_point() or tensor.is_complex()) and draw(st.booleans())
    loadable = torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble
    if draw(st.booleans()):
        tensor = torch.nn.Parameter(tensor, grad)
    else:
        # torch cannot load its own bytes for a plain float8 tensor that requires grad.
        tensor = tensor.detach().requires_grad_(grad and tensor.dtype in loadable)
    if draw(st.integers(0, 3)) == 0:
        tensor.note = draw(st.sampled_from(["a", 3, [base, torch.int8], {"me": torch.Size([1])}]))
    return tensor


@st.composite
def families(draw, torch):
    """A tensor, and some views, ties and Parameters of it."""
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    common = st.sampled_from([torch.float32, torch.complex64])
    dtype = draw(common | st.sampled_from(dense_dtypes(torch)))
    base = random_tensor(torch, shape, dtype, draw(st.integers(0, 9)))
    members = [base, *(_variant(draw, torch, base) for _ in range(draw(st.integers(0, 3))))]
    return draw(st.permutations(members))


def sparse_tensors(torch):
    grid = torch.arange(24.0).reshape(4, 6) % 5
    return {
        "coo": grid.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[2, 0, 2]], [1, 2, 3], (4,)),
        "hybrid": grid.bfloat16().to_sparse(1),
        "no entries": torch.zeros(3, 3).to_sparse(),
        "csr": grid.to_sparse_csr(),
        "csc": grid.to_sparse_csc(),
        "bsr": grid.to_sparse_bsr((2, 3)),
        "bsc": grid.to_sparse_bsc((2, 2)),
        "batched": torch.stack([grid, grid]).to_sparse_csr(),
        "coo with grad": grid.to_sparse().requires_grad_(),
        "csr with grad": grid.to_sparse_csr().requires_grad_(),
        "parameter": torch.nn.Parameter(grid.to_sparse()),
    }


def quantized_tensors(torch):
    grid = torch.arange(24.0).reshape(4, 6) / 7
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.arange(4)
    dtypes = torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4
    made = {str(dtype): torch.quantize_per_tensor(grid, 0.25, 1, dtype) for dtype in dtypes}
    made["view"] = made["torch.qint8"].t()[1:]
    made["channels"] = torch.quantize_per_channel(grid, scales, zeros, 0, torch.qint8)
    made["tied channels"] = made["channels"].detach()
    made["floats"] = torch.quantize_per_channel(grid, scales, zeros.float(), 0, torch.quint8)
    made["frozen parameter"] = torch.nn.Parameter(made["torch.quint8"], requires_grad=False)
    return made


def tied_model(torch, dtype=None):
    model = torch.nn.Sequential(
        torch.nn.Embedding(7, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 7)
    )
    model[2].weight = model[0].weight
    return model if dtype is None else model.to(dtype)
