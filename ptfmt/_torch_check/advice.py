"""Why one release of torch would refuse a file, given its findings, and what to do about it."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator

from .._limits import DEFAULT_LIMITS
from . import release_rules
from .findings import REWRITE, Findings, Kind
from .release_rules import Release, release_number

Fields = tuple[Kind, str, str, str, bool]
"""Kind, name, cause, cure, and whether the cure is code."""

_MAX_INTEGER_BYTES = 255  # LONG1 holds no more, and torch takes no other opcode for one.

_REPACK = "write it anew with `ptfmt repack`"
_DROP_FOREIGN = "remove it with `ptfmt repack --drop-foreign`"
_DROP_INTEGERS = "remove the integers that are too long with `ptfmt repack --drop-foreign`"
_STRIP_MARKS = "remove the marks with `ptfmt repack --strip-marks`"
_DAMAGED = "run `ptfmt verify` to see what is left, or get another copy"
_ADVICE = {
    release_rules.MISNAMED: "give the file a name that ends in .pt",
    release_rules.TORCHSCRIPT: "take its tensors with `ptfmt convert`",
    release_rules.LIST_SUBCLASS: _DROP_FOREIGN,
    release_rules.DICT_SUBCLASS: _DROP_FOREIGN,
    release_rules.LIST_RANGE: _STRIP_MARKS,
    release_rules.NO_RANGE: _STRIP_MARKS,
    release_rules.BAD_BYTEORDER: _DAMAGED,
    release_rules.BAD_RECORD_SIZE: _DAMAGED,
    release_rules.BAD_QUANTIZED: _DAMAGED,
    release_rules.BAD_SPARSE: _DAMAGED,
}
# These are gone from torch, so there is nothing to allow.
_REMOVED = {"torch._utils._rebuild_sparse_csr_tensor"}
# torch asks an allowed object for its name, which for these is not, or not always, the file's.
_KNOWN_BY_ANOTHER_NAME = ("numpy.core.", "pathlib.", "builtins.Ellipsis", "builtins.NotImplemented")
_REWRITTEN = re.compile(
    r"numpy\.(dtype|ndarray|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))$"
    r"|builtins\.bytes$"
)
# The usual ways for a pickle to run code. No such list is complete, but these are never advised.
_NEVER_ADVISED = re.compile(
    r"builtins\.(eval|exec|compile|open|getattr|setattr|globals|breakpoint|__import__)$"
    r"|_?(subprocess|runpy|pty|socket|shutil|importlib|ctypes|pickle|marshal|operator|dill)\."
    r"|torch\.(load|serialization\.load|storage\._load_from_bytes|hub\..*)$"
)


def obstacles(findings: Findings, release: Release) -> Iterator[Fields]:
    flags = _repack_flags(findings)
    for kind, name, cause, cure, is_code in _obstacles(findings, release):
        yield kind, name, cause, cure if is_code else _with_flags(cure, flags), is_code


def _obstacles(findings: Findings, release: Release) -> Iterator[Fields]:
    rewrite = REWRITE if findings.faults else _REPACK
    for kind, name in findings.needs:
        rule = release_rules.rule_in_force(name, release)
        if rule is None and kind == "global":
            yield _global(name, findings.modules[name], release)
        elif name in release_rules.LONG_INTEGERS and findings.integer_bytes > _MAX_INTEGER_BYTES:
            yield kind, name, _cause(name), _DROP_INTEGERS, False
        elif rule is None:
            yield kind, name, _cause(name), _advice(name, release, rewrite), False
        elif rule.module:
            yield kind, name, "it is allowed only after an import", f"import {rule.module}", True
    for fault in findings.faults:
        yield fault.kind, fault.name, fault.cause, fault.cure, False


def _repack_flags(findings: Findings) -> list[str]:
    """What any repack of this file needs, whichever obstacle it is run for."""
    flags = []
    has_long_integer = findings.integer_bytes > _MAX_INTEGER_BYTES
    has_frozenset = ("opcode", "FROZENSET") in findings.needs
    has_foreign = findings.has_foreign or any(map(_is_foreign, findings.modules))
    if has_long_integer or has_frozenset or has_foreign:
        flags.append("--drop-foreign")
    if findings.integer_bytes > DEFAULT_LIMITS.integer_bytes:
        flags.append(f"--limit integer_bytes={findings.integer_bytes}")
    return flags


def _is_foreign(name: str) -> bool:
    """A plain repack turns the others into what torch takes, as it does numpy's arrays."""
    return name not in release_rules.RULE_FOR and not _REWRITTEN.match(name)


def _with_flags(cure: str, flags: list[str]) -> str:
    def complete(command: re.Match[str]) -> str:
        lacking = [flag for flag in flags if flag not in command[0]]
        return " ".join([command[0], *lacking])

    return re.sub("(?<=`)ptfmt repack[^`]*", complete, cure)


def _cause(name: str) -> str:
    rule = release_rules.RULE_FOR.get(name)
    if rule is None:
        return "weights_only never takes it"
    cause = f"weights_only takes it from torch {rule.first}"
    if rule.end:
        cause += f" and before {rule.end}"
    return cause


def _advice(name: str, release: Release, otherwise: str) -> str:
    rule = release_rules.RULE_FOR.get(name)
    if rule and release < release_number(rule.first) and not rule.end:
        upgrade = f"use torch {rule.first} or later"
        return f"{upgrade}, or {_ADVICE[name]}" if name in _ADVICE else upgrade
    return _ADVICE.get(name, otherwise)


def _global(name: str, module: str, release: Release) -> Fields:
    rule = release_rules.RULE_FOR.get(name)
    if module in release_rules.BLOCKED_MODULES and release >= release_number(
        release_rules.BLOCKED_MODULES[module]
    ):
        return "global", name, "torch never allows anything from its module", _DROP_FOREIGN, False
    if _NEVER_ADVISED.match(name):
        return "global", name, "allowing it could let the file run any code", _DROP_FOREIGN, False
    cause = _cause(name) if rule else "it is not allowed by default"
    too_new = rule is not None and release < release_number(rule.first)
    # The name goes into a line of code, so it must be nothing but a name.
    is_plain_name = all(
        part.isascii() and part.isidentifier() and not keyword.iskeyword(part)
        for part in name.split(".")
    )
    no_allow_list = release < release_number(release_rules.FIRST_WITH_SAFE_GLOBALS)
    if too_new or no_allow_list or name in _REMOVED or not is_plain_name:
        advice = _advice(name, release, _REPACK if rule else _DROP_FOREIGN)
        return "global", name, cause, advice, False
    entry = f"({name}, '{name}')" if name.startswith(_KNOWN_BY_ANOTHER_NAME) else name
    line = f"import {module}; torch.serialization.add_safe_globals([{entry}])"
    return "global", name, cause, line, True
