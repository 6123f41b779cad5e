"""Read a checkpoint without torch, list its tensors, and save its weights in half precision.

python examples/edit.py [SOURCE.pt [TARGET.pt]]
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import ptfmt

SAMPLE = Path(__file__).with_name("model.pt")


def halved(value: Any) -> Any:
    """The same structure, with float16 in the place of float32."""
    if isinstance(value, np.ndarray) and value.dtype == np.float32 and value.ndim:  # not a count
        with np.errstate(over="raise"):
            return value.astype(np.float16)
    if isinstance(value, dict):
        for key, member in value.items():
            value[key] = halved(member)  # in place, which keeps a state_dict's _metadata
    return value


def main(source: str | Path = SAMPLE, target: str = "edited.pt") -> None:
    with ptfmt.open(source) as checkpoint:  # reads names and shapes, and no data
        for name, tensor in checkpoint.items():
            print(f"{name!a:32} {tensor.torch_dtype:10} {tensor.shape}")

    state = ptfmt.load(source)  # the saved structure, with numpy arrays for tensors
    layout = ptfmt.save(halved(state), target)
    print(f"Wrote {target} ({layout.size:,} bytes), which torch.load(weights_only=True) accepts.")


if __name__ == "__main__":
    main(*sys.argv[1:])
