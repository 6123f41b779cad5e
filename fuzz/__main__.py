"""Fuzz the parsers with atheris, one after another: `python -m fuzz SECONDS [TARGET ...]`.

The corpus grows in build/fuzz/TARGET/. An input that breaks the oracle is written beside that
folder; once its fault is fixed, keep it in fuzz/findings/TARGET/, which the tests replay.
"""

import argparse
import hashlib
import importlib
import os
import pkgutil
import re
import sys
import time
from pathlib import Path

import atheris

_FOLDER = Path("build", "fuzz")
_DICTIONARY = _FOLDER / "tokens.dict"
_NOT_PARSERS = ("cli", "conformance", "checking", "inspecting", "rewrite", "__main__")
_TOKENS = [
    *(b"\xff" * 8, b"\xff\xff\xff\x7f", b"J\xff\xff\xff\xff", b"\x8a\x08" + b"\0" * 7 + b"\x40"),
    *(b"\x8a\x09" + b"\0" * 8 + b"\1", b"G\x7f\xf8" + b"\0" * 6, b"X\0\0\0\0", b"K\0\x85"),
    *(b"null", b"true", b"-1", b"1e999", b"[]", b"{}", b'"\\ud800"', b"9223372036854775807"),
]


def main():
    with atheris.instrument_imports(include=["ptfmt"]):
        import ptfmt

        for module in pkgutil.walk_packages(ptfmt.__path__, "ptfmt."):  # most are imported lazily
            if module.name.split(".")[1] not in _NOT_PARSERS:
                importlib.import_module(module.name)
    from .targets import TARGETS

    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("seconds", type=int, help="for each target")
    parser.add_argument("targets", nargs="*", default=[*TARGETS], help=", ".join(TARGETS))
    args = parser.parse_args()
    if not TARGETS.keys() >= set(args.targets):
        parser.error(f"the targets are {', '.join(TARGETS)}")
    _FOLDER.mkdir(parents=True, exist_ok=True)
    _DICTIONARY.write_text("".join(f'"{_escaped(t)}"\n' for t in [*_TOKENS, *_known_names()]))
    return sum(_run(name, TARGETS[name], args.seconds) for name in args.targets)


def _run(name, target, seconds):
    """Fuzz in a child, since libFuzzer never returns. Whether it found something."""
    log, start = _FOLDER / f"{name}.log", time.monotonic()
    with log.open("wb") as file:
        child = os.fork()
        if not child:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
            _fuzz(_FOLDER / name, target, seconds)
    _, status, usage = os.wait4(child, 0)
    runs = re.findall(r"(?m)(?:^#|executed_units: )(\d+)", log.read_text(errors="replace"))
    print(
        f"{name}: {int(runs[-1]) if runs else 0:,} runs in {time.monotonic() - start:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU;",
        f"see {log}" if status else "no finding",
        flush=True,
    )
    return status != 0


def _fuzz(corpus, target, seconds):
    corpus.mkdir(exist_ok=True)
    for seed in target.seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    settings = {
        "max_total_time": seconds,
        "rss_limit_mb": 2048,
        "timeout": 60,
        "report_slow_units": 60,
        "dict": _DICTIONARY,
        "artifact_prefix": f"{corpus}-",
        "print_final_stats": 1,
    }
    options = [f"-{name}={value}" for name, value in settings.items()]
    atheris.Setup([sys.argv[0], *options, str(corpus)], target.run)
    atheris.Fuzz()


def _known_names():
    from ptfmt._pickling.globals.registry import all_families

    builders = all_families().builders
    names = (f"c{name.module}\n{name.qualname}\n".encode() for name in builders)
    return [name for name in names if len(name) <= 64]  # libFuzzer takes none longer


def _escaped(token):
    return "".join(f"\\x{byte:02x}" for byte in token)


sys.exit(main())
