import pytest

import ptfmt
from tests.support.skeletons import BLANK


@pytest.fixture
def path(tmp_path):
    """A new skeleton of `DATA`, with nothing filled."""
    ptfmt.create(BLANK, tmp_path / "model.pt")
    return tmp_path / "model.pt"
