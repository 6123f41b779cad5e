"""Each MUST of the specification has cases, or a reason for having none."""

import re

import pytest

from ptfmt._conformance.writer_rules import OPCODES
from tests.support.cases import ROOT
from tests.support.conformance import CASES

SPEC = ROOT / "spec"
PAGES = sorted(path.name for path in SPEC.glob("*.md") if path.name != "requirements.md")
# The README's section of this name defines the word, and so uses it without requiring anything.
DEFINITIONS = r'MUST, MUST NOT, SHOULD|"MUST accept"|meets every MUST'


def rows(page):
    text = (SPEC / "requirements.md").read_text(encoding="utf-8")
    section = text.partition(f"\n## {page}\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| (.*?) \| (.*) \|$", section, re.MULTILINE)[1:]


def unlisted(text, quotes):
    """The requirements that no quote covers. Each item of a list under a MUST is one."""
    found = []
    blocks = text.split("\n\n")
    for before, block in zip(["", *blocks], blocks, strict=False):
        flat = re.sub(DEFINITIONS, "", " ".join(block.split()))
        flat = re.sub(r"MUST( \w+)?:$", "", flat)
        for quote in quotes:
            flat = flat.replace(quote, "")
        found += re.findall(r"MUST.{0,60}", flat)
        if re.search(r"MUST( \w+)?:$", before):
            items = [" ".join(item.split()) for item in re.split(r"(?m)^- ", block)[1:]]
            found += [item for item in items if not item.startswith(tuple(quotes))]
    return found


@pytest.mark.parametrize("page", PAGES)
def test_every_requirement_is_listed(page):
    text = (SPEC / page).read_text(encoding="utf-8")
    quotes = [quote for quote, _ in rows(page)]
    assert unlisted(text, quotes) == []
    assert [quote for quote in quotes if quote not in " ".join(text.split())] == []


def test_a_new_requirement_is_noticed():
    text = "A reader MUST sing.\n\nA writer MUST:\n\n- dance;\n- bow."
    assert unlisted(text, ["bow"]) == ["MUST sing.", "dance;"]


@pytest.mark.parametrize("page", PAGES)
def test_each_has_real_cases_or_a_reason(page):
    for quote, held_by in rows(page):
        patterns = re.findall(r"`((?:in)?valid/[^`]+)`", held_by)
        assert patterns or held_by.startswith(("None: ", "The runner")), quote
        for pattern in patterns:
            assert any(case.matches(pattern) for case in CASES), pattern


def test_writers_are_held_to_the_first_table_of_opcodes():
    page = (SPEC / "pickle.md").read_text(encoding="utf-8")
    table = page.partition("| Opcode |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| ([A-Z_0-9]+) \|", table, re.MULTILINE)) == OPCODES
