"""The two reference pages name the whole public interface."""

import re

import pytest

import ptfmt
from ptfmt._cli import COMMANDS
from tests.released import interface
from tests.support.cases import ROOT


def code_words(page):
    """The words in the code spans and blocks of a page."""
    text = (ROOT / page).read_text(encoding="utf-8")
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))
    return set(re.findall(r"--[\w-]+|\w+", code))


def test_the_api_reference_has_every_name_parameter_and_member(tmp_path):
    table = interface.describe_library(tmp_path)
    del table["cli.main"]
    reference, limits = code_words("docs/api.md"), code_words("docs/security.md")
    missing = []
    for name, facts in table.items():
        known = limits if name.startswith("Limits") else reference  # which links to their table
        member = name.rpartition(".")[2].removesuffix("[]")
        words = [member, *(parameter[0] for parameter in facts.get("parameters") or ())]
        missing += [(name, word) for word in words if word not in known and word[0].isalpha()]
    assert len(table) > len(ptfmt.__all__) and missing == []


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_reference_has_every_command_and_flag(cli, command):
    usage = cli(command, "--help").out.partition("\n\n")[0]
    assert {command, *re.findall(r"--[\w-]+", usage)} - code_words("docs/cli.md") == set()
