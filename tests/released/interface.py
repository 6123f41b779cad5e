"""The public interface as plain data: a table from each name, command or flag to its facts.

Annotations and `__module__` are left out, because no program that uses ptfmt depends on them.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import numpy as np

import ptfmt
from ptfmt._cli import main

from .releases import output_of, run

# A standard base brings members that vary with Python, so the base is recorded in their place.
STANDARD_BASES = (ValueError, UserWarning, Mapping, tuple)

PROTOCOLS = (
    *("__getitem__", "__setitem__", "__contains__", "__iter__", "__len__"),
    *("__enter__", "__exit__", "__array__", "__bool__", "__int__", "__float__"),
    "__dataclass_fields__",
)

# The docs leave these constructors and members out, which makes them private.
PRIVATE_CONSTRUCTORS = {"BaseTensor", "Checkpoint", "Layout", "Storage", "Tensor"}
PRIVATE_CONSTRUCTORS |= {"Compatibility.problems[]", "Tensor.marks[]", "DTensor.placements[]"}
PRIVATE_CONSTRUCTORS |= {"Difference", "Difference.changes[]"}
PRIVATE_MEMBERS = {
    "Error": {"at", "inside"},
    "Limits": {"check"},
    "QScheme": {"NAMES"},
    "TensorLayout": {"NAMES"},
}

# An Opaque serves these documented methods on demand, so `dir` does not list them.
UNLISTED = {"Opaque": ["get", "items", "keys"]}

# The docs tell users to assign to these, so none may become read-only.
ASSIGNED = {"subclass", "offsets", "min_seqlen", "max_seqlen"}


def describe(scratch):
    """Describe the ptfmt that is imported. `scratch` is an empty folder."""
    return {**describe_library(scratch), **describe_commands(), **describe_statuses(scratch)}


def describe_library(scratch):
    table = {"__version__": {"kind": "attribute"}, "cli.main": describe_function(main)}
    with contextlib.ExitStack() as stack:
        instances = make_instances(scratch, stack)
        for name in ptfmt.__all__:
            value = getattr(ptfmt, name)
            if inspect.isclass(value):
                alike = [instance for instance in instances if type(instance) is value]
                table.update(describe_class(name, value, alike))
            elif callable(value):
                table[name] = describe_function(value)
            else:
                table[name] = {"kind": "attribute"}
        for name in ptfmt.lazy.__all__:
            table[f"lazy.{name}"] = describe_function(getattr(ptfmt.lazy, name))
        for name, part in parts_of(instances).items():
            table.update(describe_class(name, type(part), [part]))
    return table


def make_instances(scratch, stack):
    """Objects of the public classes, since attributes set by a constructor show nowhere else."""
    values = np.ones(2, np.float32)
    integers = np.ones(2, np.int8)
    path = scratch / "sample.pt"
    layout = ptfmt.save({"w": values, "set": {1}}, path)
    errors = [value for value in public_classes().values() if issubclass(value, ptfmt.Error)]
    return [
        *(error("cause") for error in errors),
        layout,
        stack.enter_context(ptfmt.open(path)),
        stack.enter_context(ptfmt.Writer(io.BytesIO())),
        ptfmt.verify(path),
        ptfmt.check(path, torch_version="2.4"),
        ptfmt.convert(path, scratch / "converted.pt"),
        ptfmt.diff({"w": values}, {"w": values + 1}),
        ptfmt.load(pickle.dumps({"args": argparse.Namespace(_hidden=1)}))["args"],
        ptfmt.Limits(),
        ptfmt.Size([2]),
        ptfmt.Device("cuda:1"),
        ptfmt.DType("float32"),
        ptfmt.TensorLayout("sparse_coo"),
        ptfmt.QScheme("per_tensor_affine"),
        ptfmt.Storage.from_array(values),
        ptfmt.tensor(values, attrs={"_dynamo_weak_dynamic_indices": {0}}),
        ptfmt.SparseTensor([[0, 1]], values, (2,)),
        ptfmt.SparseTensor(([0, 1, 2], [0, 1]), values, (2, 2), "sparse_csr"),
        ptfmt.SparseTensor(([0, 1, 2], [0, 1]), values, (2, 2), "sparse_csc"),
        ptfmt.QuantizedTensor(integers, scale=0.5, zero_point=0),
        ptfmt.JaggedTensor.from_arrays([values]),
        ptfmt.NestedTensor.from_arrays([values]),
        ptfmt.WrapperTensor("mylib.Scaled", (2,), "float32", attrs={"inner": integers}),
        ptfmt.DTensor(values, (4,), ["shard:0"], mesh_shape=[2], rank=1),
    ]


def parts_of(instances):
    """Objects that users are handed, but whose classes have no public name."""
    by_class = {type(instance): instance for instance in instances}
    return {
        "Layout.records[]": by_class[ptfmt.Layout].records[0],
        "Layout.tensors[]": by_class[ptfmt.Layout].tensors["w"],
        "Compatibility.problems[]": by_class[ptfmt.Compatibility].problems[0],
        "Difference.changes[]": by_class[ptfmt.Difference].changes[0],
        "Tensor.marks[]": by_class[ptfmt.Tensor].marks[0],
        "DTensor.placements[]": by_class[ptfmt.DTensor].placements[0],
    }


def public_classes():
    values = {name: getattr(ptfmt, name) for name in ptfmt.__all__}
    return {name: value for name, value in values.items() if inspect.isclass(value)}


def describe_class(name, cls, instances):
    known = {**public_classes(), **{base.__name__: base for base in STANDARD_BASES}}
    bases = sorted(label for label, base in known.items() if issubclass(cls, base))
    facts = {"kind": "class", "bases": [base for base in bases if base != name]}
    if name not in PRIVATE_CONSTRUCTORS and not issubclass(cls, Warning):
        facts["parameters"] = parameters_of(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        facts["items"] = list(cls._fields)

    names = {member for owner in [cls, *instances] for member in dir(owner)}
    names = {member for member in names if member in PROTOCOLS or not member.startswith("_")}
    names |= {member for member in UNLISTED.get(name, ()) if hasattr(instances[0], member)}
    for base in bases:
        names -= PRIVATE_MEMBERS.get(base, set())
    for base in STANDARD_BASES:
        if issubclass(cls, base):
            names -= set(dir(base))

    table = {name: facts}
    for member in sorted(names):
        table[f"{name}.{member}"] = describe_member(cls, member, instances)
    return table


def describe_member(cls, name, instances):
    if name in PROTOCOLS:
        return {"kind": "protocol"}
    value = getattr(cls, name, None)
    if inspect.isfunction(value) or inspect.ismethod(value):
        if inspect.isfunction(inspect.getattr_static(cls, name)):
            return {"kind": "method", "parameters": parameters_of(value)[1:]}
        return describe_function(value)

    # A property and a plain attribute read the same, so one may become the other.
    facts = {"kind": "attribute"}
    if name in ASSIGNED and instances and takes_assignment(instances[0], name):
        facts["assignable"] = True
    return facts


def takes_assignment(instance, name):
    try:
        setattr(instance, name, getattr(instance, name))
    except (AttributeError, ptfmt.Error):
        return False
    return True


def describe_function(function):
    return {"kind": "function", "parameters": parameters_of(function)}


def parameters_of(function):
    """Each parameter's name and kind, and the `repr` of its default or None if it has none."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {field.name: field.default_factory for field in fields}
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        factory = factories.get(parameter.name, dataclasses.MISSING)
        default = parameter.default if factory is dataclasses.MISSING else factory()
        shown = None if default is parameter.empty else repr(default)
        # No caller can see the name of *args or **kwargs.
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
        name = stars.get(parameter.kind, parameter.name)
        parameters.append([name, parameter.kind.name.lower(), shown])
    return parameters


def describe_commands():
    overview = parser_of()
    (commands,) = [action.choices for action in overview._actions if action.choices]
    table = {"ptfmt": {"kind": "command"}, **describe_flags("ptfmt", overview)}
    for command in commands:
        table.update(describe_parser(f"ptfmt {command}", parser_of(command)))
    return table


def parser_of(*command):
    """The parser behind a --help, which unlike the text tells defaults and what can repeat."""
    spy = mock.patch.object(argparse.ArgumentParser, "format_help", autospec=True, return_value="")
    with spy as format_help:
        output_of(*command, "--help")
    return format_help.call_args.args[0]


def describe_parser(name, parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    shown = [[action.metavar or action.dest, value_count(action)] for action in positionals]
    return {name: {"kind": "command", "positionals": shown}, **describe_flags(name, parser)}


def describe_flags(command, parser):
    table = {}
    for action in parser._actions:
        for option in action.option_strings:
            facts = {"kind": "flag", "values": value_count(action), "required": action.required}
            if action.nargs != 0:
                facts["repeatable"] = isinstance(action, argparse._AppendAction)
                facts["choices"] = action.choices and sorted(action.choices)
            # The default of --jobs is the machine's number of cores.
            if action.nargs != 0 and option != "--jobs":
                facts["default"] = default_of(action)
            table[f"{command} {option}"] = facts
    return table


def default_of(action):
    """A default that a user could type. Others, such as [], only stand for an absent flag."""
    return action.default if isinstance(action.default, (str, int, float)) else None


def value_count(action):
    return "1" if action.nargs is None else str(action.nargs)


def describe_statuses(scratch):
    """The exit status in each situation that the docs give one for."""
    names = ["sound", "other", "damaged", "blank", "with_set", "text", "absent", "out"]
    sound, other, damaged, blank, with_set, text, absent, out = (
        scratch / f"{name}.pt" for name in names
    )
    # With no second tensor to keep, a salvage would fail outright.
    layout = ptfmt.save({"w": np.ones(4, np.float32), "kept": np.ones(2, np.int8)}, sound)
    ptfmt.save({"w": np.full(4, np.nan, np.float32)}, other)
    ptfmt.save({"set": {1}}, with_set)
    ptfmt.create({"w": ptfmt.empty((4,), "float32")}, blank)
    data = bytearray(sound.read_bytes())
    data[layout.tensors["w"].offset] ^= 1
    damaged.write_bytes(data)
    text.write_text("This is no checkpoint.")
    spec = scratch / "unbound.json"
    spec.write_text('{"tensors": {"w": {"shape": ["n"], "dtype": "float32"}}}')

    situations = {
        "--version": ["--version"],
        "verify of a sound file": ["verify", sound],
        "verify of a damaged file": ["verify", damaged],
        "verify of an unfinished skeleton": ["verify", blank],
        "diff of equal files": ["diff", sound, sound],
        "diff of different files": ["diff", sound, other],
        "diff that skips a tensor": ["diff", blank, blank],
        "stats that finds no NaN": ["stats", sound, "--nonfinite"],
        "stats that finds a NaN": ["stats", other, "--nonfinite"],
        "salvage that loses nothing": ["repack", sound, out, "--salvage", "--force"],
        "salvage that loses a tensor": ["repack", damaged, out, "--salvage", "--force"],
        "finalize of a sealed file": ["finalize", sound],
        "finalize of an unfinished skeleton": ["finalize", blank],
        "check of a file that loads": ["check", with_set],
        "check of a file that does not load": ["check", with_set, "--torch-version", "2.4"],
        "dump of a sound file": ["dump", sound],
        "dump of a damaged file": ["dump", damaged],
        "conformance that passes": ["conformance", "--case", "valid/views/transposed"],
        "conformance that fails": [
            *("conformance", "--case", "valid/views/transposed"),
            *("--reader", f"'{sys.executable}' -c pass {{}}"),
        ],
        "an unknown command": ["no-such-command"],
        "an unknown flag": ["ls", sound, "--no-such-flag"],
        "an unknown name": ["show", sound, "no.such.name"],
        "an unbound size": ["skeleton", spec, absent],
        "an input that is absent": ["ls", absent],
        "an input that is no checkpoint": ["ls", text],
        "an output that exists": ["convert", sound, other],
        "an output that cannot be written": ["repack", sound, text / "out.pt"],
    }
    with contextlib.redirect_stderr(io.StringIO()):
        statuses = {situation: run(*words)[0] for situation, words in situations.items()}
        statuses["an interrupt"] = status_when_interrupted("ls", str(sound))
    statuses["a closed pipe"] = status_with_closed_pipe("ls", str(sound))
    return {f"exit status for {what}": {"status": status} for what, status in statuses.items()}


class Interrupting(io.StringIO):
    def write(self, text):
        raise KeyboardInterrupt


def status_when_interrupted(*words):
    with contextlib.redirect_stdout(Interrupting()):
        try:
            return main(words)
        except KeyboardInterrupt:
            return None  # Letting it through would stop the whole test run.


def status_with_closed_pipe(*words):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        # From this folder, `-m` finds the same ptfmt as this process has.
        folder = Path(ptfmt.__file__).parents[1]
        command = [sys.executable, "-m", "ptfmt", *words]
        return subprocess.run(command, stdout=pipe, cwd=folder, timeout=120).returncode
