"""Putting in the place of each pickled module what its `state_dict()` would give."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._dtypes import DTYPES
from .._errors import Advice, CorruptError, RequestError
from .._limits import Budget
from .._opaque import Opaque, fields_of
from .._tensors.base import BaseTensor
from .._tensors.dense import tensor
from .._text import quote
from .children import STATE, child_values, is_container, label_text
from .modules import (
    SCRIPT_OBJECT,
    Module,
    is_native_object,
    is_quantized,
    is_script_module,
    module_of,
)
from .rebuild import substitute
from .survey import Survey
from .walk import Path, name_of, prefix_of, root_path, walk

_ENTRY_COST = 256  # about the bytes that one entry takes, besides its name
_SCRIPT_DTYPES = {5: "float16", 12: "qint8", 13: "quint8", 16: "quint4x2"}  # by torch's numbers
_CHECKPOINTED = "_checkpoint_wrapped_module"
_DO_WITHOUT = Advice.naming(
    "without {}, all its tensors are taken", ("state_dict=True", "--state-dict")
)


def with_state_dicts(tree: Any, budget: Budget) -> Any:
    """A copy of `tree` with state_dicts for its modules, or `tree` itself if it has none.

    A scripted quantized module gives the state_dict of the module that it was scripted from,
    since its own has no weights. Where the answer would take running code, this raises.
    """
    modules = list(_outermost_modules(tree))
    if not modules:
        return tree
    survey = Survey(tree, budget.limits)
    state_dicts = {id(node): _state_dict(node, survey, budget) for node in modules}
    if id(tree) in state_dicts:
        return state_dicts[id(tree)]
    return substitute(survey, state_dicts)


def _outermost_modules(tree: Any) -> Iterator[Opaque]:
    seen = set()
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if not is_container(node) or id(node) in seen:
            continue
        seen.add(id(node))
        if type(node) is Opaque and (is_script_module(node) or module_of(node) is not None):
            yield node
        else:
            waiting += child_values(node)[0]


def _state_dict(root: Opaque, survey: Survey, budget: Budget) -> OrderedDict[str, Any]:
    entries: OrderedDict[str, Any] = OrderedDict()
    metadata: OrderedDict[str, Any] = OrderedDict()
    modules: dict[Path, Module] = {}

    def is_submodule(path: Path) -> bool:
        if path.parent is None:
            return True
        submodules = modules[path.parent].submodules
        return path.kind is STATE and path.key in submodules and path.value is not None

    for path, node in walk(survey, budget, is_submodule, shared="always", top=root_path(root)):
        if not is_submodule(path):
            continue
        budget.limits.check("depth", path.depth, "the depth of modules inside modules")
        name = name_of(path)
        module = modules[path] = _known_module(node, name)
        metadata[name] = {"version": _version(node, module)}
        # Activation checkpointing takes its wrapper out of the entries' names only.
        prefix = prefix_of(path).replace(_CHECKPOINTED + ".", "")
        for label, value in _own_entries(module, budget):
            budget.repeat(_ENTRY_COST + len(prefix) + len(label), "making the state_dict")
            entries[prefix + label] = value
        _apply_hooks(module, name, metadata[name])
    if not entries and is_script_module(root) and "CONSTANTS" in root:
        raise RequestError(
            "this module's state_dict is empty: its weights were frozen into constants",
            advice=_DO_WITHOUT,
        )
    vars(entries)["_metadata"] = metadata
    return entries


def _known_module(node: Any, path: str) -> Module:
    if type(node) is not Opaque:
        raise CorruptError(f"the submodule {quote(path)} is {quote(node)}")
    module = module_of(node)
    if module is None:
        raise _unknowable(path, f"{quote(Opaque.name(node))} pickles itself in a way of its own")
    return module


def _unknowable(path: str, reason: str) -> RequestError:
    subject = quote(path) if path else "the module"
    cause = f"the state_dict of {subject} cannot be known without running code, as {reason}"
    return RequestError(cause, advice=_DO_WITHOUT)


def _own_entries(module: Module, budget: Budget) -> Iterator[tuple[str, Any]]:
    for table in (module.parameters, module.buffers):
        for key, value in table.items():
            if value is not None:
                yield label_text(key), _detached(value)
    for name, value in module.additions.items():
        yield name, _addition(name, value, budget)
    for key, value in module.fields.items():
        # A graph that was quantized with FX has packed weights of its own.
        is_packed = type(value) is Opaque and value._global == SCRIPT_OBJECT
        if is_packed and "_packed_weight" in label_text(key):
            yield label_text(key), value


def _detached(value: Any) -> Any:
    """A new tensor on the same storage. Only a subclass needs its attributes."""
    if not isinstance(value, BaseTensor):
        return value
    plain = value._copy()
    plain.requires_grad = plain.is_parameter = False
    if plain._class is None:
        plain._attrs = plain._slots = None
        plain._empty_state = False
    else:
        plain.attrs.pop("_is_param", None)
    return plain


def _addition(name: str, value: Any, budget: Budget) -> Any:
    if name == "scale" and type(value) is float:
        with np.errstate(over="ignore"):
            return tensor(np.array(value, np.float32))
    if name == "zero_point" and type(value) is int and value.bit_length() < 64:
        return tensor(np.array(value, np.int64))
    if name == "dtype" and type(value) is int and value in _SCRIPT_DTYPES:
        return DTYPES[_SCRIPT_DTYPES[value]]
    if type(value) is Opaque and is_native_object(value):
        return _as_script_object(value, budget)
    return value


def _as_script_object(root: Opaque, budget: Budget) -> Any:
    """An object of a C++ class as Python pickles it, given as TorchScript does."""
    survey = Survey(root, budget.limits, budget=budget)
    copy = Survey(substitute(survey, {}), budget.limits)
    maker = Opaque(SCRIPT_OBJECT)
    for node in copy.containers:
        if type(node) is Opaque and node._making == "new" and is_native_object(node):
            Opaque.state.set(node, (Opaque.state(node), Opaque.name(node)))
            node._global, node._callee = SCRIPT_OBJECT, maker
    return copy.root


def _apply_hooks(module: Module, path: str, metadata: dict[str, Any]) -> None:
    """Do what torch's own hooks do to a module's metadata, and refuse any other hook."""
    hooks = module.fields.get("_state_dict_hooks")
    for hook in hooks.values() if isinstance(hooks, dict) else ():
        name = _hook_name(hook)
        if name == "SpectralNormStateDictHook":
            weight = label_text(_field(_field(hook, "fn"), "name"))
            metadata.setdefault("spectral_norm", {})[f"{weight}.version"] = 1
        elif name == "_post_state_dict_hook" and _CHECKPOINTED in module.submodules:
            continue
        elif name != "_save_packed_weight":
            raise _unknowable(path, f"it has the hook {quote(name)}")


def _field(value: Any, name: str) -> Any:
    return fields_of(value).get(name)


def _hook_name(hook: Any) -> str:
    if type(hook) is not Opaque:
        return type(hook).__name__
    name: str = Opaque.args(hook)[1] if hook._is_lookup else Opaque.name(hook)
    return name.rpartition(".")[2]


def _version(node: Opaque, module: Module) -> int:
    """The `_version` of the module's class, which a pickle does not hold. Most have 1."""
    own = module.fields.get("_version")
    if type(own) is int:
        return own
    place, name = node._global
    if is_quantized(node) and ".reference." not in place:
        if name == "LinearPackedParams" and "weight" in module.additions:
            return 2 if "dtype" in module.additions else 1
        if name.startswith("Linear"):
            return 4 if ".dynamic." in place else 3
        if name in ("LSTM", "GRU") and ".dynamic." in place:
            return 2
    if is_script_module(node):
        return 1
    # Norms and observers are known by their buffers, which the classes derived from them have too.
    if "num_batches_tracked" in module.buffers and "track_running_stats" in module.fields:
        return 2
    if "eps" in module.buffers and "qscheme" in module.fields:
        return 3
    if place.endswith(".qat.modules.conv_fused") and name.startswith("ConvBn"):
        return 2
    return 1
