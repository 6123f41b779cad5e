"""Fuzz one parser with atheris: `python -m fuzz TARGET SECONDS [libFuzzer flags]`.

The corpus grows in build/fuzz/TARGET/. An input that breaks the oracle is written beside that
folder; once its fault is fixed, keep it in fuzz/findings/TARGET/, which the tests replay.
"""

import argparse
import hashlib
import importlib
import pkgutil
import sys
from pathlib import Path

import atheris

_NOT_PARSERS = ("cli", "conformance", "checking", "inspecting", "rewriting", "__main__")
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
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("seconds", type=int)
    args, flags = parser.parse_known_args()
    corpus = Path("build", "fuzz", args.target)
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in TARGETS[args.target].seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    tokens = corpus.with_name("tokens.dict")
    tokens.write_text("".join(f'"{_spelled(token)}"\n' for token in [*_TOKENS, *_known_names()]))
    settings = {
        "max_total_time": args.seconds,
        "rss_limit_mb": 2048,
        "timeout": 30,
        "dict": tokens,
        "artifact_prefix": f"{corpus}-",
        "print_final_stats": 1,
    }
    options = [f"-{name}={value}" for name, value in settings.items()]
    atheris.Setup([sys.argv[0], *options, *flags, str(corpus)], TARGETS[args.target].run)
    atheris.Fuzz()


def _known_names():
    from ptfmt.pickling.known import BUILDERS

    names = (f"c{name.module}\n{name.qualname}\n".encode() for name in BUILDERS)
    return [name for name in names if len(name) <= 64]  # libFuzzer's most


def _spelled(token):
    return "".join(f"\\x{byte:02x}" for byte in token)


main()
