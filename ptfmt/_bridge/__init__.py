"""torch's own tensors, in and out, for a process that has torch.

A value can be torch's only if the caller has imported torch, so torch is looked for in
`sys.modules`. Only `to_torch` imports it, and a process without it loads nothing but this file.
"""

from __future__ import annotations

import sys
from typing import Any

from .._tree.survey import Survey


def loaded_torch() -> Any:
    """The torch module if this process has imported it, and otherwise None."""
    torch = sys.modules.get("torch")
    return torch if isinstance(getattr(torch, "UntypedStorage", None), type) else None


def is_torch_tensor(value: object) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.Tensor)


def from_torch(
    tree: Any,
    survey: Survey | None = None,
    *,
    allow_reserved: bool = False,
    reserve_meta: bool = False,
) -> Any:
    """`tree` with ptfmt's values in place of torch's, or `tree` itself if it has none of those.

    No tensor's data is read or copied, and `tree` is not changed. Pass its `survey` if there is
    one already. Fake tensors and DTensors become reserved space if `allow_reserved`, and are
    otherwise refused. Meta tensors stay meta, unless `reserve_meta`.
    """
    torch = loaded_torch()
    if torch is None:
        return tree
    survey = survey or Survey(tree, unfold=False)
    if not survey.other_types:
        return tree
    from .incoming import Importer, torch_types

    theirs = torch_types(torch)
    if not any(issubclass(kind, theirs) for kind in survey.other_types):
        return tree
    importer = Importer(torch, allow_reserved=allow_reserved, reserve_meta=reserve_meta)
    return importer.translate(tree, keep=survey.flat)
