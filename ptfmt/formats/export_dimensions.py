"""Which dimensions of an exported program's inputs are dynamic, and within what range.

A dynamic size is sympy's text for an expression. It is rewritten as text, and is never evaluated.
"""

from __future__ import annotations

import re
from typing import Any

from ..errors import CorruptError
from ..limits import Limits
from ..text import quote
from .json_fields import field

_SYMBOL = re.compile(r"Symbol\('(\w{1,99})'(?:, \w{1,30}=(?:True|False)){0,30}\)")
_INTEGER = re.compile(r"Integer\((-?\d{1,19})\)")
# An operation with none inside it. Brackets stand for parentheses until all are rewritten.
_INNERMOST = re.compile(r"(Add|Mul|Pow|FloorDiv)\(([^()]*)\)")
_LONGEST_EXPRESSION = 2000
_DEEPEST_EXPRESSION = 6
_UNBOUNDED = (1 << 63) - 2  # how releases up to 2.4 say that there is no bound


def variant(union: Any, name: str) -> Any:
    """What a union of the export schema holds as `name`, or None if it is another variant."""
    if type(union) is not dict:
        return None
    return union.get("$value") if union.get("$type") == name else union.get(name)


def dynamic_dimensions(program: Any, limits: Limits) -> dict[str, dict[int, dict[str, Any]]]:
    """For each tensor that the caller passes, its dynamic axes: `symbol`, `min` and `max`."""
    module = field(program, "graph_module", dict)
    values = field(field(module, "graph", dict), "tensor_values", dict)
    ranges = field(program, "range_constraints", dict, {})
    inputs: dict[str, dict[int, dict[str, Any]]] = {}
    for name in _user_inputs(field(module, "signature", dict)):
        if type(name) is not str or name not in values or name in inputs:
            continue  # not a tensor
        meta = field(values, name, dict)
        sizes = field(field(meta, "meta", dict, meta), "sizes", list)  # one deeper in torch 2.1
        limits.check("dimensions", len(sizes), "the number of dimensions")
        inputs[name] = {}
        for axis, size in enumerate(sizes):
            if (expression := variant(size, "as_expr")) is not None:
                symbol = _as_printed(field(expression, "expr_str", str))
                if not symbol.isdigit():  # specialised after all
                    bounds = field(ranges, symbol, dict, {})
                    low, high = _bound(bounds, "min_val"), _bound(bounds, "max_val")
                    inputs[name][axis] = {"symbol": symbol, "min": low, "max": high}
    return inputs


def _user_inputs(signature: dict[str, Any]) -> list[Any]:
    if "input_specs" not in signature:  # torch 2.1
        return field(signature, "user_inputs", list)
    specs = (variant(spec, "user_input") for spec in field(signature, "input_specs", list))
    tensors = (variant(field(spec, "arg", dict), "as_tensor") for spec in specs if spec)
    return [field(tensor, "name", str) for tensor in tensors if tensor]


def _as_printed(text: str) -> str:
    """`2*s0 + 1` for sympy's long form of it. The short form is the key of its range."""
    if len(text) > _LONGEST_EXPRESSION:
        return text
    short = _INTEGER.sub(r"\1", _SYMBOL.sub(r"\1", text))
    for _ in range(_DEEPEST_EXPRESSION):
        short = _INNERMOST.sub(_infix, short)
    return short.replace("[", "(").replace("]", ")")


def _infix(call: re.Match[str]) -> str:
    operation, operands = call[1], call[2].split(", ")
    if operation == "Add":
        return " + ".join(operands).replace("+ -", "- ")
    if operation == "Mul":
        return re.sub(r"^-1\*", "-", "*".join(_grouped(text, " ") for text in operands))
    tight = [_grouped(text, " *") for text in operands]
    return "**".join(tight) if operation == "Pow" else f"[{'//'.join(tight)}]"


def _grouped(text: str, looser: str) -> str:
    """`looser` has the marks of the operators that bind less tightly. A sum has spaces."""
    return f"[{text}]" if any(mark in text for mark in looser) else text


def _bound(bounds: dict[str, Any], key: str) -> int | None:
    value = bounds.get(key)
    if value is not None and type(value) is not int:
        raise CorruptError(f"a dimension's range has {quote(value)} as its {key}")
    return None if value is not None and abs(value) >= _UNBOUNDED else value
