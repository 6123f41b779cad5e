"""The `.pt2` archives of `torch.export.save`: flat up to torch 2.7, and in folders since.

A program reads as one dict: its weights and constants under their dotted names, and then
`sample_inputs`. An archive of several programs is a dict of those.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from .._containers.bundle import Bundle
from .._dtypes import DTYPES
from .._errors import CorruptError, UnsupportedError, located
from .._limits import Limits
from .._pickling.globals.tensors import build_dense, build_view
from .._storage.storage import Storage
from .._tensors.dense import Tensor
from .._text import quote
from .._values import Device
from .json_text import field, read_json
from .reading import Contents, Reading

_FLAT_PROGRAM = "serialized_exported_program.json"
_STRIDED = 7

# The export schema numbers dtypes in its own way.
_DTYPE_CODES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}

_SYMBOL = re.compile(r"Symbol\('(\w{1,99})'(?:, \w{1,30}=(?:True|False)){0,30}\)")
_INTEGER = re.compile(r"Integer\((-?\d{1,19})\)")
# An operation with none inside it. Brackets stand for parentheses until all are rewritten.
_INNERMOST = re.compile(r"(Add|Mul|Pow|FloorDiv)\(([^()]*)\)")
_MAX_EXPRESSION = 2000
_MAX_EXPRESSION_DEPTH = 6
_UNBOUNDED = (1 << 63) - 2  # how releases up to 2.4 say that there is no bound


_MODULE = re.compile(r"(\w+):\((?:getattr\()*L\['\w+'\](.*),[\w.<>]+\)")
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]|\['([^'.]+)'\]|, '([^'.]+)'\)")
_MAX_ENTRY = 1000


NamedValues = Iterator[tuple[Any, Any]]


def read_export(bundle: Bundle, reading: Reading) -> Contents:
    if _FLAT_PROGRAM in bundle:
        programs = {"model": (_FLAT_PROGRAM, _flat_members(bundle, reading))}
    else:
        programs = {}
        for name in bundle.names():
            match = re.fullmatch(r"models/([^/]+)\.json", name)
            if match:
                programs[match[1]] = name, _members(bundle, reading, match[1])
    if not programs:
        raise UnsupportedError(
            "this .pt2 archive holds no exported program, perhaps only compiled code",
            advice="write one with torch.export.save",
        )
    trees, dimensions = {}, {}
    for model, (record, members) in programs.items():
        trees[model] = _as_dict(members)
        program = read_json(bundle, record)
        if type(program) is dict and program.get("schema_version") == 1:
            trees[model] = _with_module_names(trees[model], program)
        prefix = f"{model}." if len(programs) > 1 else ""
        for name, dynamic in _dynamic_dimensions(program, reading.limits).items():
            dimensions[prefix + name] = dynamic
    tree = trees if len(trees) > 1 else trees.popitem()[1]
    return Contents(tree, "pt2", details={"dynamic_dimensions": dimensions})


def _as_dict(members: NamedValues) -> dict[str, Any]:
    """A name can come twice: once as a weight, and once as a constant."""
    table: dict[str, Any] = {}
    for name, value in members:
        if type(name) is not str:
            raise CorruptError(f"a weight or constant has {quote(name)} as its name")
        if name in table:
            name += "#2"
        if name in table:
            raise CorruptError(f"several weights or constants are named {quote(name)}")
        table[name] = value
    return table


def _flat_members(bundle: Bundle, reading: Reading) -> NamedValues:
    for part in ("state_dict", "constants"):
        for suffix in ("pt", "json"):  # torch 2.1 and 2.2 call a nested checkpoint .json
            yield from _saved_table(bundle, reading, f"serialized_{part}.{suffix}")
    if not any(f"serialized_state_dict.{suffix}" in bundle for suffix in ("pt", "json")):
        raise CorruptError(f"the {bundle.part} 'serialized_state_dict.pt' is missing")
    yield from _sample_inputs(bundle, reading, "serialized_example_inputs.pt")


def _members(bundle: Bundle, reading: Reading, model: str) -> NamedValues:
    for part in ("weights", "constants"):
        folder = f"data/{part}/"
        if f"{folder}{model}.pt" in bundle:  # torch 2.8
            yield from _saved_table(bundle, reading, f"{folder}{model}.pt")
            continue
        config = read_json(bundle, f"{folder}{model}_{part}_config.json")
        for name, entry in field(config, "config", dict).items():
            with located(tensor=name):
                value = _payload(bundle, reading, folder + field(entry, "path_name", str), entry)
            yield name, value
    yield from _sample_inputs(bundle, reading, f"data/sample_inputs/{model}.pt")


def _saved(bundle: Bundle, reading: Reading, name: str) -> Any:
    reading.budget.repeat(bundle.size(name), "reading nested checkpoints")
    with located(place=f"{bundle.part} {quote(name)}"):
        return reading.read_nested(bundle.source(name))


def _saved_table(bundle: Bundle, reading: Reading, name: str) -> NamedValues:
    table = _saved(bundle, reading, name) if name in bundle and bundle.size(name) else {}
    if not isinstance(table, dict):
        raise CorruptError(f"the {bundle.part} {quote(name)} holds {quote(table)}, not a dict")
    return iter(table.items())


def _sample_inputs(bundle: Bundle, reading: Reading, name: str) -> NamedValues:
    if name not in bundle or not bundle.size(name):
        return
    match _saved(bundle, reading, name):
        case tuple((tuple(args), dict(kwargs))):
            yield "sample_inputs", {"args": args, "kwargs": kwargs}
        case other if other is not None:
            yield "sample_inputs", other


def _payload(bundle: Bundle, reading: Reading, name: str, entry: Any) -> Any:
    if field(entry, "use_pickle", bool):
        return _saved(bundle, reading, name)
    meta = field(entry, "tensor_meta", dict)
    code, layout = field(meta, "dtype", int), field(meta, "layout", int, _STRIDED)
    if code not in _DTYPE_CODES or layout != _STRIDED:
        raise UnsupportedError(f"ptfmt knows no dtype {quote(code)} in layout {quote(layout)}")
    dtype, device = DTYPES[_DTYPE_CODES[code]], field(meta, "device", dict)
    tag = str(Device(field(device, "type", str), device.get("index")))
    shape = [_size(size) for size in field(meta, "sizes", list)]
    stride = [_size(step) for step in field(meta, "strides", list)]
    offset = _size(meta.get("storage_offset"))
    view = build_view(reading.context, dtype, shape, stride, offset)
    if view.size and not bundle.size(name):
        # A fake tensor has an empty record. torch loads it as zeros, which it never held.
        built = Tensor(Storage.empty(view.byte_range[1], dtype, device="meta"), view)
    else:
        storage = bundle.storage(name, dtype, "cpu" if tag == "meta" else tag)
        built = build_dense(reading.context, storage, dtype, (offset, shape, stride))
    requires_grad = field(meta, "requires_grad", bool, False)
    return built._describe(requires_grad, field(entry, "is_param", bool, False), None)


def _size(node: Any) -> Any:
    return node if type(node) is int else _variant(node, "as_int")


# Dynamic dimensions. A dynamic size is sympy's text for an expression, which is rewritten as text
# and never evaluated.


def _variant(union: Any, name: str) -> Any:
    """What a union of the export schema holds as `name`, or None if it is another variant."""
    if type(union) is not dict:
        return None
    return union.get("$value") if union.get("$type") == name else union.get(name)


def _dynamic_dimensions(program: Any, limits: Limits) -> dict[str, dict[int, dict[str, Any]]]:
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
            expression = _variant(size, "as_expr")
            if expression is None:
                continue
            symbol = _as_printed(field(expression, "expr_str", str))
            if not symbol.isdigit():  # A number means that the size was specialised after all.
                bounds = field(ranges, symbol, dict, {})
                low, high = _bound(bounds, "min_val"), _bound(bounds, "max_val")
                inputs[name][axis] = {"symbol": symbol, "min": low, "max": high}
    return inputs


def _user_inputs(signature: dict[str, Any]) -> list[Any]:
    if "input_specs" not in signature:  # torch 2.1
        return field(signature, "user_inputs", list)
    specs = (_variant(spec, "user_input") for spec in field(signature, "input_specs", list))
    tensors = (_variant(field(spec, "arg", dict), "as_tensor") for spec in specs if spec)
    return [field(tensor, "name", str) for tensor in tensors if tensor]


def _as_printed(text: str) -> str:
    """`2*s0 + 1` for sympy's long form of it. The short form is the key of its range."""
    if len(text) > _MAX_EXPRESSION:
        return text
    short = _INTEGER.sub(r"\1", _SYMBOL.sub(r"\1", text))
    for _ in range(_MAX_EXPRESSION_DEPTH):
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


# The names that torch 2.1 replaced. It names a module after its own variable for it, such as
# `L__self___fc`. The nodes that use the module record the expression behind the variable:
# `L__self___fc:(L['self'].fc,Linear)`.


def _with_module_names(table: dict[str, Any], program: Any) -> dict[str, Any]:
    """A name stays as it is unless its module's path is recorded."""
    graph = field(field(program, "graph_module", dict), "graph", dict)
    paths = {}
    for node in field(graph, "nodes", list, []):
        stack = field(field(node, "metadata", dict, {}), "nn_module_stack", str, "")
        for entry in stack.split(";"):
            match = _MODULE.fullmatch(entry[:_MAX_ENTRY])
            if match and match[2] and not _STEP.sub("", match[2]):
                paths[match[1]] = ".".join(map("".join, _STEP.findall(match[2])))
    renamed = {}
    for name, value in table.items():
        module, dot, rest = name.partition(".")
        renamed[paths.get(module, module) + dot + rest] = value
    return renamed if len(renamed) == len(table) else table
