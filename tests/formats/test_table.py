"""The table names its code as text, so nothing else would notice a name that has gone stale."""

import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import ptfmt
from ptfmt._formats import table
from ptfmt._formats.reading import Reading

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("row", table.FORMATS, ids=lambda row: row.name)
def test_every_row_names_code_that_exists(row):
    is_wrapper = row.form in (table.Form.ARCHIVE, table.Form.COMPRESSED)
    assert bool(row.reader) != is_wrapper
    for name in filter(None, (row.reader, row.writer, row.recovery)):
        assert callable(table.imported(name))


@pytest.mark.needs("ml_dtypes")
def test_a_plain_checkpoint_imports_no_other_format():
    code = "import sys, ptfmt; ptfmt.load('examples/model.pt'); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    names = {name for row in table.FORMATS for name in (row.reader, row.writer, row.recovery)}
    modules = {"ptfmt._formats." + name.partition(":")[0] for name in names if name}
    assert modules.intersection(imported) == {"ptfmt._formats.torch_zip"}


def test_a_dropped_reading_lets_go_without_the_collector():
    gc.disable()
    try:
        dropped = weakref.ref(Reading())
        assert dropped() is None
    finally:
        gc.enable()


def test_check_keeps_a_semicolon_that_the_file_has(tmp_path):
    path = tmp_path / "model.pt"
    path.write_text("Access denied; sign in\n")
    (problem,) = ptfmt.check(path).problems
    assert "Access denied; sign in" in problem.cause
    assert problem.cure.startswith("if downloaded")


def test_advice_survives_pickling(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(b"GGUF" + bytes(100))
    with pytest.raises(ptfmt.NotACheckpointError) as caught:
        ptfmt.load(path)
    assert pickle.loads(pickle.dumps(caught.value)).cause.endswith(
        "; read it with the gguf package"
    )
