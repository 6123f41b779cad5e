"""Today's interface holds all that each release had. Never edit a record to make this pass."""

import argparse
import dataclasses
import inspect
import json

import pytest

import ptfmt

from . import interface
from .growth import breaks
from .releases import RELEASES


def recorded(release):
    return json.loads((release / "interface.json").read_bytes())


def test_the_first_release_is_recorded():
    assert "0.1.0" in [release.name for release in RELEASES]


def test_the_interface_has_only_grown(release, tmp_path):
    found = breaks(recorded(release), interface.describe(tmp_path))
    assert not found, "\n".join(found)


# The rest shows that the test above can fail, and that growth does not make it fail.


def set_default(patch, function, name, value):
    signature = inspect.signature(function)
    parameters = dict(signature.parameters)
    parameters[name] = parameters[name].replace(default=value)
    changed = signature.replace(parameters=list(parameters.values()))
    patch.setattr(function, "__signature__", changed, raising=False)


def remove_name(patch, name):
    patch.setattr(ptfmt, "__all__", [other for other in ptfmt.__all__ if other != name])


def remove_member(patch, cls, name):
    for owner in cls.__mro__:
        if name in vars(owner):
            patch.delattr(owner, name)


def set_base(patch, name, base):
    patch.setattr(ptfmt, name, type(name, (base,), {}))


@pytest.mark.parametrize(
    "change, arguments, expected",
    [
        (remove_name, ["strip_marks"], "strip_marks: is gone"),
        (remove_member, [ptfmt.Tensor, "unpack"], "Tensor.unpack: is gone"),
        (remove_member, [ptfmt.Tensor, "__float__"], "Tensor.__float__: is gone"),
        (set_default, [ptfmt.load, "mmap", True], "load: the default of mmap changed"),
        (set_default, [ptfmt.Limits, "depth", 511], "Limits: the default of depth changed"),
        (set_default, [ptfmt.Limits, "depth", 10**6], None),
        (set_base, ["LimitError", ptfmt.CorruptError], "LimitError: is now a CorruptError"),
        (set_base, ["UnsealedWarning", RuntimeWarning], "UnsealedWarning: bases changed"),
    ],
)
def test_a_change_to_the_package_is_judged(change, arguments, expected, monkeypatch, tmp_path):
    before = interface.describe_library(tmp_path)
    change(monkeypatch, *arguments)
    found = breaks(before, interface.describe_library(tmp_path))
    assert len(found) == (expected is not None), found
    assert all(sentence.startswith(expected) for sentence in found)


@pytest.mark.parametrize(
    "function, allowed",
    [
        (lambda a, b=1, *, c=2, d=3: 0, True),
        (lambda a, b=1, *, d=3, c=2: 0, True),
        (lambda a, b=1, *, new=0, c=2, d=3: 0, True),
        (lambda a, b=1, new=0, *, c=2, d=3: 0, True),
        (lambda a=0, b=1, c=2, *, d=3, **more: 0, True),
        (lambda a, b=1, *, c=2: 0, False),
        (lambda renamed, b=1, *, c=2, d=3: 0, False),
        (lambda b=1, a=0, *, c=2, d=3: 0, False),
        (lambda a, new=0, b=1, *, c=2, d=3: 0, False),
        (lambda a, *, b=1, c=2, d=3: 0, False),
        (lambda a, /, b=1, *, c=2, d=3: 0, False),
        (lambda a, b=5, *, c=2, d=3: 0, False),
        (lambda a, b, *, c=2, d=3: 0, False),
        (lambda a, b=1, *, c=2, d=3, new: 0, False),
    ],
    ids=lambda value: str(inspect.signature(value)) if callable(value) else None,
)
def test_a_change_to_a_signature_is_judged(function, allowed):
    old = {"f": interface.describe_function(lambda a, b=1, *, c=2, d=3: 0)}
    new = {"f": interface.describe_function(function)}
    assert (breaks(old, new) == []) == allowed


def test_a_changed_default_factory_is_found():
    def describe(factory):
        field = dataclasses.field(default_factory=factory)
        cls = dataclasses.make_dataclass("C", [("items", object, field)])
        return interface.describe_class("C", cls, [cls()])

    assert breaks(describe(list), describe(list)) == []
    assert breaks(describe(list), describe(dict)) != []


ARGUMENTS = {
    "SRC": {},
    "DST": {},
    "--key": {},
    "--force": {"action": "store_true"},
    "--include": {"action": "append", "default": []},
    "--tier": {"choices": ["a", "b"]},
    "--alignment": {"default": 64},
}


def command_with(changes):
    parser = argparse.ArgumentParser()
    for name, options in {**ARGUMENTS, **changes}.items():
        if options is not None:
            parser.add_argument(name, **options)
    return interface.describe_parser("ptfmt go", parser)


@pytest.mark.parametrize(
    "changes, allowed",
    [
        ({"--new": {}}, True),
        ({"--key": {"action": "append", "default": []}}, True),
        ({"--tier": {"choices": ["a", "b", "c"]}}, True),
        ({"DST": {"nargs": "?"}}, True),
        ({"NEW": {"nargs": "?"}}, True),
        ({"--key": None}, False),
        ({"--key": {"action": "store_true"}}, False),
        ({"--key": {"nargs": "+"}}, False),
        ({"--key": {"required": True}}, False),
        ({"--force": {"nargs": "?"}}, False),
        ({"--include": {}}, False),
        ({"--tier": {"choices": ["a"]}}, False),
        ({"--alignment": {"default": 128}}, False),
        ({"--new": {"required": True}}, False),
        ({"DST": None}, False),
        ({"SRC": {"metavar": "DST"}, "DST": {"metavar": "SRC"}}, False),
        ({"NEW": {}}, False),
    ],
    ids=str,
)
def test_a_change_to_a_command_is_judged(changes, allowed):
    assert (breaks(command_with({}), command_with(changes)) == []) == allowed


def test_a_changed_exit_status_is_found(release):
    name = "exit status for diff of different files"
    changed = {**recorded(release), name: {"status": 0}}
    assert breaks(recorded(release), changed) == [f"{name}: status changed from 1 to 0"]
