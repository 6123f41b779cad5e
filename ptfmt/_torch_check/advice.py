"""Why one release of torch would refuse a file, given its findings, and what to do about it."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator

from .._limits import DEFAULT_LIMITS
from .._pickling.globals.code_runners import runs_code
from .._pickling.globals.known import SAFE
from . import release_rules
from .findings import REWRITE, Findings, Kind, Named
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
    release_rules.NEEDLESS_ZIP64: _REPACK,
    release_rules.LIST_SUBCLASS: _DROP_FOREIGN,
    release_rules.DEQUE: _DROP_FOREIGN,
    release_rules.DICT_SUBCLASS: _DROP_FOREIGN,
    release_rules.LIST_RANGE: _STRIP_MARKS,
    release_rules.NO_RANGE: _STRIP_MARKS,
    release_rules.BAD_BYTEORDER: _DAMAGED,
    release_rules.BAD_RECORD_SIZE: _DAMAGED,
    release_rules.BAD_QUANTIZED: _DAMAGED,
    release_rules.BAD_SPARSE: f"fill it if it is a skeleton; otherwise {_DAMAGED}",
}
_SAFE = frozenset(map(str, SAFE))
_REMOVED = "torch._utils._rebuild_sparse_csr_tensor"  # It is gone, so there is nothing to allow.
_REWRITTEN = re.compile(
    r"numpy\.(dtype|dtypes\.\w+|ndarray)$|numpy\._?core\.multiarray\.(_reconstruct|scalar)$"
    rf"|numpy\._?core\.numeric\._frombuffer$|builtins\.bytes$|{_REMOVED}$"
)
# These run no code of the file's by themselves, but they are never advised either.
_REACHES_THE_SYSTEM = re.compile(
    r"(builtins|_?io)\.open$|(os|posix|nt|sys|shutil|_?socket|_?operator|dill)\."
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
            yield _global(findings.globals[name], release)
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
    has_foreign = findings.has_foreign or any(map(_is_foreign, findings.globals))
    if has_long_integer or has_frozenset or has_foreign:
        flags.append("--drop-foreign")
    if findings.integer_bytes > DEFAULT_LIMITS.integer_bytes:
        flags.append(f"--limit integer_bytes={findings.integer_bytes}")
    return flags


def _is_foreign(name: str) -> bool:
    """A plain repack turns the others into what torch takes, as it does numpy's arrays."""
    return name not in _SAFE and not _REWRITTEN.match(name)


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
    if rule is None or release >= release_number(rule.first):
        return _ADVICE.get(name, otherwise)
    if rule.end:
        return _ADVICE.get(name, f"use torch {rule.first} or later, but before {rule.end}")
    upgrade = f"use torch {rule.first} or later"
    return f"{upgrade}, or {_ADVICE[name]}" if name in _ADVICE else upgrade


def _global(named: Named, release: Release) -> Fields:
    name = str(named.today)
    refusal = _why_never_allowed(named, release)
    if refusal is not None:
        return "global", name, refusal, _DROP_FOREIGN, False
    rule = release_rules.RULE_FOR.get(name)
    cause = _cause(name) if rule else "it is not allowed by default"
    is_too_new = name in _SAFE and rule is not None and release < release_number(rule.first)
    line = None if is_too_new or name == _REMOVED else _line_that_allows(named, release)
    if line is None:
        advice = _advice(name, release, _DROP_FOREIGN if _is_foreign(name) else _REPACK)
        return "global", name, cause, advice, False
    return "global", name, cause, line, True


def _why_never_allowed(named: Named, release: Release) -> str | None:
    if runs_code(str(named.today)):
        return "it can run any code"
    blocked_from = release_rules.BLOCKED_MODULES.get(named.today.module)
    if blocked_from is not None and release >= release_number(blocked_from):
        return "torch never allows anything from its module"
    if _REACHES_THE_SYSTEM.match(str(named.today)):
        return "it is not safe to allow"
    return None


def _line_that_allows(named: Named, release: Release) -> str | None:
    """None if that release has no way to allow it, or if its name is more than a name."""
    module, qualname = named.today
    words = [*module.split("."), qualname, *str(named.in_file).split(".")]
    if qualname == "torch" or not all(map(_is_identifier, words)):
        return None
    is_translated = {named.in_file.module, str(named.in_file)} & release_rules.TRANSLATED
    sought = named.today if is_translated else named.in_file
    # An object's own name is not the file's if its class has moved, so the file's is given too.
    if release >= release_number(release_rules.FIRST_WITH_NAMED_GLOBALS):
        entry = f"({qualname}, '{sought}')"
    elif release >= release_number(release_rules.FIRST_WITH_SAFE_GLOBALS) and sought == named.today:
        entry = qualname
    else:
        return None
    if module == "pathlib._local":  # Only Python 3.13 has it.
        module = "pathlib"
    # A package may hide its own module, as `torch.optim` does `adam`, but not from this form.
    return f"from {module} import {qualname}; torch.serialization.add_safe_globals([{entry}])"


def _is_identifier(word: str) -> bool:
    return word.isascii() and word.isidentifier() and not keyword.iskeyword(word)
