import json
from typing import NamedTuple

import pytest

from ptfmt.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in a fresh folder, and checks its status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        result = Result(main(list(map(str, words))), *capsys.readouterr())
        assert status is None or result.status == status, result
        return result

    return run
