"""The process in which torch runs: one JSON request a line in, one JSON reply a line out.

A request is {"path", "weights_only"}, and optionally "save_as" (a path to save the loaded object
to) or "describe": false. A reply has "value" if the file loaded, and "error" if not.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import re
import sys
import warnings
from contextlib import suppress
from typing import Any, NoReturn

import torch

from . import example_classes  # noqa: F401  (makes `example` importable)
from .description import Node
from .torch_describer import TorchDescriber


class _OntoCpu(dict[Any, str]):
    """A `map_location` for every device that holds data."""

    def get(self, location: Any, default: Any = None) -> str:
        return "meta" if str(location) == "meta" else "cpu"


def serve(imports: list[str]) -> None:
    # Replies get a descriptor of their own, so that nothing torch prints is taken for one.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Before 2.6, torch.load hands TorchScript to this even under weights_only, and it runs code.
    torch.jit.load = _refuse_torchscript
    for name in imports:
        with suppress(ImportError):  # Old releases lack some, and then refuse the file.
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    allowed: list[object] = getattr(torch.serialization, "get_safe_globals", list)()
    print(json.dumps({"release": str(torch.__version__)}), file=replies)
    for line in sys.stdin:
        _forget_last_file(allowed)
        print(json.dumps(_answer(**json.loads(line))), file=replies)


def _refuse_torchscript(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError("the kit does not let torch run TorchScript")


def _forget_last_file(allowed: list[object]) -> None:
    if hasattr(torch.serialization, "clear_safe_globals"):
        # Handling one file can import a module that widens the allow-list for the next.
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(allowed)
    with suppress(RuntimeError):
        # A load that fails leaves its sparse tensors queued, to fail the next.
        torch._utils._validate_loaded_sparse_tensors()


def _answer(path: str, weights_only: bool, save_as: str = "", describe: bool = True) -> Node:
    try:
        tree = torch.load(path, map_location=_OntoCpu(), weights_only=weights_only)
    except Exception as error:
        return {"loaded": False, "error": _summary(error)}
    try:
        if save_as:
            torch.save(tree, save_as)
        return {"loaded": True, "value": TorchDescriber().describe(tree) if describe else None}
    except Exception as error:
        return {"loaded": True, "error": _summary(error)}


def _summary(error: Exception) -> str:
    # torch wraps the unpickler's one useful line in a page of advice.
    text = str(error).split("WeightsUnpickler error:")[-1].strip()
    # Keep the first sentence, and no path.
    sentence = re.split(r"\n|\. | on <module | INTERNAL ASSERT", text)[0]
    return f"{type(error).__name__}: {sentence}"
