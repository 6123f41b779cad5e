"""The specification's tables, code and example agree with ptfmt's tables and torch's files."""

import pickletools
import re
import struct
import zipfile

from ptfmt._conformance.cases import TIERS
from ptfmt._dtypes import DTYPES
from ptfmt._opaque import Global
from ptfmt._pickling.globals import known, registry
from ptfmt._torch_check import release_rules
from ptfmt._values import TensorLayout
from tests.support.cases import ROOT
from tests.support.conformance import BY_NAME, VALID

PAGES = {path.name: path.read_text("utf-8") for path in (ROOT / "spec").glob("*.md")}
REFERENCE = release_rules.release_number(release_rules.REFERENCE)


def tables(page, *headings):
    """The rows of each table on the page that starts with those headings."""
    pattern = re.escape("| " + " | ".join(headings) + " |") + r".*\n.*\n((?:\|.*\n)+)"
    found = re.findall(pattern, PAGES[page])
    assert found
    return [
        [[cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in body.splitlines()]
        for body in found
    ]


def code(text):
    return re.findall(r"`([^`]+)`", text)


def test_the_dtype_table():
    (rows,) = tables("tensors.md", "Name", "Bytes", "Swap", "Storage class")
    listed = {
        name: (int(size), int(swap), cls.strip("`") or None)
        for names, size, swap, cls, _ in rows
        for name in code(names)
    }
    assert listed == {n: (d.itemsize, d._swap_width, d._storage_class) for n, d in DTYPES.items()}


def listed_globals():
    (rows,) = tables("pickle.md", "Module", "Names", "Safe")
    return {
        Global(*code(module), name): safe for module, names, safe in rows for name in code(names)
    }


def test_the_globals_table():
    listed = listed_globals()
    by_rule = {Global("torch", name) for name in DTYPES} | set(known.TENSOR_CLASSES)
    by_rule |= {name for name, dtype in known.STORAGE_CLASSES.items() if dtype}
    named = {value for value in vars(known).values() if isinstance(value, Global)}
    assert listed.keys() | by_rule == {
        *named,
        *known.SAFE,
        *known.CONSTANTS,
        *known.STORAGE_CLASSES,
    }
    assert {name for name, safe in listed.items() if safe != "no"} | by_rule == known.SAFE


def test_every_call_that_ptfmt_follows_is_specified():
    words = set(re.findall(r"\w+", " ".join(code(" ".join(PAGES.values()).replace("```", "")))))
    names = registry.all_families().builders.keys() - known.TENSOR_CLASSES.keys()
    assert sorted(str(name) for name in names if name.qualname not in words) == []


def test_the_safe_column_is_what_check_goes_by():
    for name, safe in listed_globals().items():
        rule = release_rules.rule_in_force(str(name), REFERENCE)
        assert safe == (
            "no" if not rule else f"after `import {rule.module}`" if rule.module else "yes"
        )


def test_the_opcode_tables():
    safe, others = tables("pickle.md", "Opcode", "Byte", "Operand")
    true_codes = {opcode.name: f"`{ord(opcode.code):02X}`" for opcode in pickletools.opcodes}
    assert {name: byte for name, byte, *_ in safe + others}.items() <= true_codes.items()
    assert {row[0] for row in safe} == {
        n for n in true_codes if release_rules.rule_in_force(n, REFERENCE)
    }
    assert f"These {len(safe)} are all" in PAGES["pickle.md"]


def test_the_layouts():
    (rows,) = tables("pickle.md", "Value", "Form")
    assert set(code(dict(rows)["layout"])[1:]) == set(TensorLayout.NAMES)


def test_the_tiers():
    (rows,) = tables("cases.md", "Tier", "Covers")
    assert [tier.strip("`") for tier, _ in rows] == list(TIERS)


def test_every_node_and_field_of_the_cases_is_defined():
    (rows,) = tables("cases.md", "`type`", "Fields", "Details")
    defined = {kind: code(" ".join(rest)) for kinds, *rest in rows for kind in code(kinds)}
    defined["ndarray"] = defined["numpy_scalar"] = defined["tensor"]
    seen, pending = set(), [case.value for case in VALID]
    while pending:
        value = pending.pop()
        if isinstance(value, dict) and "type" in value:
            seen.add(value["type"])
            fields = {*value, *value.get("details", ())} - {
                "type",
                "id",
                "details",
                "data",
                "sha256",
            }
            assert fields <= set(defined[value["type"]]), value["type"]
        if isinstance(value, dict | list):
            pending.extend(value.values() if isinstance(value, dict) else value)
    assert seen == defined.keys()


def test_the_example_spells_out_its_file():
    spelled = b""
    for rows in tables("example.md", "Offset", "Bytes"):
        for offset, cell, _ in rows:
            assert int(offset) == len(spelled)
            for text, byte, count in re.findall(r'"([^"]*)"|(\w\w)(?:\u00d7(\d+))?', cell):
                spelled += text.encode() + bytes.fromhex(byte) * int(count or 1)
    assert spelled == BY_NAME["valid/dense/vector"].path.read_bytes()


def records_of(path):
    """(name, crc, payload), read with no check of the CRC, which a skeleton would fail."""
    data = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            start = entry.header_offset + 30
            start += sum(struct.unpack("<HH", data[start - 4 : start]))
            yield entry.filename.partition("/")[2], entry.CRC, data[start:][: entry.file_size]


def test_the_code_for_the_serialization_id_gives_torchs():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", PAGES["container.md"], re.DOTALL)[1], namespace)
    unaltered = [case for case in VALID if case.origin == "default"]
    for case in [*unaltered, BY_NAME["valid/skeleton/state_dict"]]:
        *records, (_, _, identifier) = records_of(case.path)
        assert namespace["serialization_id"](records) == identifier.decode(), case.name
