"""Export a model with the dynamic dimensions that were marked on its saved inputs. Needs torch.

`torch.export` ignores `mark_dynamic`, and wants a spec. `ptfmt.dynamic_shapes` makes one.
"""

import torch
from torch.export import Dim

import ptfmt

DIMS = {"auto": Dim.AUTO, "static": Dim.STATIC}

# Earlier, perhaps under another torch release, someone saved example inputs.
batch = torch.randn(4, 8)
torch._dynamo.mark_dynamic(batch, 0)
torch.save((batch,), "inputs.pt")

with ptfmt.open("inputs.pt") as ck:
    spec = ptfmt.dynamic_shapes(ck.tree)
    inputs = tuple(torch.from_numpy(tensor.numpy()) for tensor in ck.tree)
print("marks:", spec)

shapes = tuple({dim: DIMS[kind] for dim, kind in dims.items()} for dims in spec)
program = torch.export.export(torch.nn.Linear(8, 3), inputs, dynamic_shapes=shapes).module()
print("a batch of 9 gives", tuple(program(torch.randn(9, 8)).shape))
try:
    program(torch.randn(9, 5))
except (AssertionError, RuntimeError):
    print("another width is refused")
