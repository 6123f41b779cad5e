"""The docs' code runs, their links lead somewhere, and they cover the public names.

A page's Python blocks run in order, in one namespace and in a folder that holds model.pt. A
comment on the line before a block changes that: `<!-- not run -->` or `<!-- needs: torch dask -->`.
"""

import re
import runpy
import shlex
import shutil
import sys

import numpy as np
import pytest

import ptfmt
from tests.support.cases import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("spec/*.md")])
BLOCK = re.compile(r"(?:<!-- (not run|needs: [\w ]+) -->\n+)?^```python\n(.*?)^```", re.M | re.S)


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def runs():
    """Each page as far as it needs nothing more, and again whole if some block does."""
    for page in PAGES:
        blocks = [b for b in BLOCK.findall(page.read_text(encoding="utf-8")) if b[0] != "not run"]
        needs = sorted({module for note, _ in blocks for module in note.split()[1:]})
        if plain := [code for note, code in blocks if not note]:
            yield pytest.param(plain, id=page_name(page))
        if needs:
            whole, mark = [code for _, code in blocks], pytest.mark.needs(*needs)
            yield pytest.param(whole, id=f"{page_name(page)} whole", marks=mark)


def allowed_by_torch():
    """An example that shortens this list breaks later loads, in a reader's program as in tests."""
    torch = sys.modules.get("torch")
    return set(torch.serialization.get_safe_globals()) if torch else set()


@pytest.mark.parametrize("blocks", list(runs()))
def test_code_runs(blocks, tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples" / "model.pt", tmp_path)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    allowed = allowed_by_torch()
    for code in blocks:
        exec(code, namespace)
    assert allowed <= allowed_by_torch()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_pages_that_the_code_names_exist():
    code = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("ptfmt/**/*.py"))
    named = re.findall(r"\b(?:docs|spec)/[\w-]+\.md", code)
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_reference_covers_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in ptfmt.__all__ if not re.search(rf"(?m)(`|^){name}\b", reference)] == []
    assert all(hasattr(ptfmt, name) for name in ptfmt.__all__)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name}" not in readme] == []


def readme_commands():
    lines = re.findall(r"^ptfmt (.*)", (ROOT / "README.md").read_text(encoding="utf-8"), re.M)
    return {words[0]: words for words in (shlex.split(line, comments=True) for line in lines)}


@pytest.mark.parametrize(
    "command, status, output",
    [("diff", 1, "head.bias  changed"), ("stats", 0, ""), ("convert", 0, "edited.safetensors")],
)
def test_the_readmes_commands(cli, tmp_path, command, status, output):
    shutil.copy(ROOT / "examples" / "model.pt", tmp_path)
    _, first_block = BLOCK.search((ROOT / "README.md").read_text(encoding="utf-8")).groups()
    exec(first_block, {})
    assert output in cli(*readme_commands()[command], status=status).out


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("node") is None, reason="needs node")
def test_the_readmes_conformance_run(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert re.search(r"(\d\d+) of \1 cases pass", cli(*readme_commands()["conformance"]).out)


def test_the_main_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["edit.py"])
    runpy.run_path(str(ROOT / "examples" / "edit.py"), run_name="__main__")
    assert re.search(r"'head.weight' +bfloat16 +\(10, 32\)", capsys.readouterr().out)
    before, after = ptfmt.load(ROOT / "examples" / "model.pt"), ptfmt.load("edited.pt")
    assert after["embed.weight"].dtype == np.float16
    np.testing.assert_allclose(after["embed.weight"], before["embed.weight"], rtol=1e-3, atol=1e-6)
    assert after._metadata == before._metadata
