"""The two reference pages name the whole public interface."""

import argparse
import contextlib
import inspect
import io
import pickle
import re
from collections.abc import Mapping

import numpy as np
import pytest

import ptfmt
from ptfmt._cli import COMMANDS
from tests.support.cases import ROOT

# What these bases bring is documented by Python.
STANDARD_BASES = (ValueError, Mapping, tuple)

# The docs leave these constructors and members out, which makes them private.
PRIVATE_CONSTRUCTORS = {"BaseTensor", "Checkpoint", "Difference", "Layout", "Storage", "Tensor"}
PRIVATE_MEMBERS = {"at", "inside", "check", "NAMES"}


def code_words(page):
    """The words in the code spans and blocks of a page."""
    text = (ROOT / page).read_text(encoding="utf-8")
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))
    return set(re.findall(r"--[\w-]+|\w+", code))


def make_instances(scratch, stack):
    """Objects of the public classes, since attributes set by a constructor show nowhere else."""
    values = np.ones(2, np.float32)
    integers = np.ones(2, np.int8)
    path = scratch / "sample.pt"
    layout = ptfmt.save({"w": values, "set": {1}}, path)
    return [
        ptfmt.Error("cause"),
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


def unnamed_parts(instances):
    """Objects that users are handed, but whose classes have no public name."""
    by_class = {type(instance): instance for instance in instances}
    return [
        by_class[ptfmt.Layout].records[0],
        by_class[ptfmt.Layout].tensors["w"],
        by_class[ptfmt.Compatibility].problems[0],
        by_class[ptfmt.Difference].changes[0],
        by_class[ptfmt.Tensor].marks[0],
        by_class[ptfmt.DTensor].placements[0],
    ]


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return set(named) - {"self"}


def members_of(instance):
    """The names of an object's public members, and of its methods' parameters."""
    names = {name for name in dir(instance) if not name.startswith("_")} - PRIVATE_MEMBERS
    for base in STANDARD_BASES:
        if isinstance(instance, base):
            names -= set(dir(base))
    members = [getattr(type(instance), name, None) for name in names]
    return names.union(*map(parameters_of, filter(inspect.isfunction, members)))


def public_words(scratch):
    """Pairs of a public name and the words that its entry in the reference needs."""
    for module in (ptfmt, ptfmt.lazy):
        for name in module.__all__:
            value = getattr(module, name)
            yield name, {name}
            if callable(value) and name not in PRIVATE_CONSTRUCTORS:
                yield name, parameters_of(value)
    with contextlib.ExitStack() as stack:
        instances = make_instances(scratch, stack)
        for instance in [*instances, *unnamed_parts(instances)]:
            yield type(instance).__name__, members_of(instance)


def test_the_api_reference_has_every_name_parameter_and_member(tmp_path):
    reference = code_words("docs/api.md")
    limits = reference | code_words("docs/security.md")  # The reference links to their table.
    missing = []
    for name, words in public_words(tmp_path):
        missing += [(name, word) for word in words - (limits if name == "Limits" else reference)]
    assert missing == []


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_reference_has_every_command_and_flag(cli, command):
    usage = cli(command, "--help").out.partition("\n\n")[0]
    assert {command, *re.findall(r"--[\w-]+", usage)} - code_words("docs/cli.md") == set()
