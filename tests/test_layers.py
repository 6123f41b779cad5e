"""Imports run one way, only files/ touches the operating system, and `import ptfmt` is light."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = sorted((ROOT / "ptfmt").rglob("*.py"))


def layers():
    """The folders and modules in the architecture page's table, from the top down."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    return re.findall(r"`(\w+)(?:/|\.py)`", " ".join(first_cells))


def parts_of(path):
    return path.relative_to(ROOT / "ptfmt").with_suffix("").parts


def nodes_of(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imported_by(path):
    """The dotted names that a module imports, wherever in it, as lists of their parts."""
    package = ["ptfmt", *parts_of(path)[:-1]]
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, alias.name] for alias in node.names)


def test_the_architecture_page_lists_every_part():
    assert set(layers()) == {parts_of(path)[0] for path in MODULES} - {"__init__", "__main__"}


def test_imports_point_down():
    order = ["__main__", "__init__", *layers()]
    upward = [
        f"{path.relative_to(ROOT)} imports {'.'.join(name)}"
        for path in MODULES
        for name in imported_by(path)
        if name[0] == "ptfmt"
        and name[1:] != ["__version__"]
        and order.index(name[1]) < order.index(parts_of(path)[0])
    ]
    assert upward == []


def test_only_files_touches_the_operating_system():
    system = {"fcntl", "fsspec", "glob", "mmap", "shutil", "socket", "subprocess", "tempfile"}
    on_strings = {"PathLike", "basename", "dirname", "fsdecode", "fspath", "join", "path", "sep"}
    on_strings |= {"split", "splitext"}
    found = []
    for path in MODULES:
        if parts_of(path)[0] not in ("files", "cli", "conformance"):
            found += [(path.name, name[0]) for name in imported_by(path) if name[0] in system]
            found += [
                (path.name, ast.unparse(node))
                for node in nodes_of(path)
                if isinstance(node, ast.Attribute)
                and ast.unparse(node.value) in ("os", "os.path")
                and node.attr not in on_strings
            ]
    assert found == []


def test_only_the_conformance_kit_imports_torch():
    users = {parts_of(p)[0] for p in MODULES if any(n[0] == "torch" for n in imported_by(p))}
    assert users == {"conformance"}


@pytest.mark.parametrize(
    "work", ["pass", "ptfmt.save(ptfmt.open('examples/model.pt').tree, io.BytesIO())"]
)
def test_what_is_imported(work):
    """The sample holds bfloat16, which needs ml_dtypes only to become an array."""
    code = f"""
import io, sys, numpy
before = set(sys.modules)
import ptfmt
{work}
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert set(imported) - ({"zlib_ng"} if work != "pass" else set()) <= {"ptfmt", "numpy"}
