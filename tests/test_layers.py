"""Imports run one way, each layer keeps to its job, and `import ptfmt` is light."""

import ast
import functools
import graphlib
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


@functools.cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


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


def module_name(path):
    return ".".join(["ptfmt", *parts_of(path)]).removesuffix(".__init__")


NAMES = set(map(module_name, MODULES))


def named_in_a_table(path):
    """The modules that a table of strings stands ready to import."""
    if "import_module(" not in path.read_text(encoding="utf-8"):
        return
    package = ".".join(["ptfmt", *parts_of(path)[:-1]])
    for node in nodes_of(path):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = f"{package}.{node.value.lstrip('.').partition(':')[0]}"
            if name in NAMES:
                yield name


def dependencies(path):
    """The modules of ptfmt that one needs: at its top, in a function, for types or by name."""
    found = set(named_in_a_table(path))
    for name in imported_by(path):
        if name[0] == "ptfmt" and name[1:] != ["__version__"]:
            whole = ".".join(name)
            found.add(whole if whole in NAMES else ".".join(name[:-1]))
    return found - {module_name(path)}


@pytest.fixture(scope="module")
def graph():
    graph = {module_name(path): dependencies(path) for path in MODULES}
    # A storage, its store and its check are made for each other, and name each other's types.
    graph["ptfmt._storage.store"] -= {"ptfmt._storage.storage", "ptfmt._storage.check"}
    graph["ptfmt._storage.ahead"] -= {"ptfmt._storage.storage"}
    graph["ptfmt._storage.check"] -= {"ptfmt._storage.storage"}
    yield graph
    nodes_of.cache_clear()


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_imports_by_name_are_seen(graph):
    assert "ptfmt._formats.safetensors" in graph["ptfmt._formats.table"]
    assert circle_in(graph | {"ptfmt._errors": {"ptfmt._load"}}) is not None


def test_imports_point_down(graph):
    order = ["__main__", "__init__", *layers()]

    def rank(name):
        return order.index(name.split(".")[1] if "." in name else "__init__")

    upward = [(a, b) for a, needed in graph.items() for b in needed if rank(b) < rank(a)]
    assert upward == []


def test_no_modules_import_each_other(graph):
    assert circle_in(graph) is None


def test_no_subfolders_import_each_other(graph):
    def folder_of(name):
        parts = name.split(".")
        return ".".join(parts[:3]) if len(parts) > 3 else name

    folders = {}
    for name, needed in graph.items():
        folders.setdefault(folder_of(name), set()).update(map(folder_of, needed))
    assert circle_in({name: needed - {name} for name, needed in folders.items()}) is None


def test_only_the_storage_layer_knows_which_store_a_storage_has():
    """So does a module that defines a store."""
    found = []
    for path in MODULES:
        if parts_of(path)[0] in ("_storage", "_lazy"):
            continue
        nodes = nodes_of(path)
        classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
        if any(ast.unparse(base).endswith("Store") for c in classes for base in c.bases):
            continue
        for node in nodes:
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                if node.attr in ("_store", "_slot"):
                    found.append((path.name, ast.unparse(node)))
            elif isinstance(node, (ast.Compare, ast.Call)):
                text = ast.unparse(node)
                if re.fullmatch(r"isinstance\(.*Store\)|type\(.*\) is (not )?\w*Store", text):
                    found.append((path.name, text))
    assert found == []


def test_only_io_touches_the_operating_system():
    system = {"fcntl", "fsspec", "glob", "mmap", "shutil", "socket", "subprocess", "tempfile"}
    on_strings = {"PathLike", "basename", "dirname", "fsdecode", "fspath", "join", "path", "sep"}
    on_strings |= {"split", "splitext"}
    found = []
    for path in MODULES:
        if parts_of(path)[0] not in ("_io", "_cli", "_conformance"):
            found += [(path.name, name[0]) for name in imported_by(path) if name[0] in system]
            found += [
                (path.name, ast.unparse(node))
                for node in nodes_of(path)
                if isinstance(node, ast.Attribute)
                and ast.unparse(node.value) in ("os", "os.path")
                and node.attr not in on_strings
            ]
    assert found == []


def test_only_the_conformance_kit_and_to_torch_import_torch():
    users = {parts_of(p) for p in MODULES if any(n[0] == "torch" for n in imported_by(p))}
    assert {parts for parts in users if parts[0] != "_conformance"} == {("_bridge", "outgoing")}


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
    for_work = {"zlib_ng", "__mp_main__"} if work != "pass" else set()  # multiprocessing's alias
    assert set(imported) - for_work <= {"ptfmt", "numpy"}
