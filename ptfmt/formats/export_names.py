"""Giving back to weights the names that torch 2.1 replaced when it exported them.

That release names a module after its own variable for it, such as `L__self___fc`. The nodes that
use the module record the expression behind the variable: `L__self___fc:(L['self'].fc,Linear)`.
"""

from __future__ import annotations

import re
from typing import Any

from .json_fields import field

_MODULE = re.compile(r"(\w+):\((?:getattr\()*L\['\w+'\](.*),[\w.<>]+\)")
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]|\['([^'.]+)'\]|, '([^'.]+)'\)")
_LONGEST_ENTRY = 1000


def with_module_names(table: dict[str, Any], program: Any) -> dict[str, Any]:
    """A name stays as it is unless its module's path is recorded."""
    graph = field(field(program, "graph_module", dict), "graph", dict)
    paths = {}
    for node in field(graph, "nodes", list, []):
        for entry in field(field(node, "metadata", dict, {}), "nn_module_stack", str, "").split(
            ";"
        ):
            match = _MODULE.fullmatch(entry[:_LONGEST_ENTRY])
            if match and match[2] and not _STEP.sub("", match[2]):
                paths[match[1]] = ".".join(map("".join, _STEP.findall(match[2])))
    renamed = {}
    for name, value in table.items():
        module, dot, rest = name.partition(".")
        renamed[paths.get(module, module) + dot + rest] = value
    return renamed if len(renamed) == len(table) else table
