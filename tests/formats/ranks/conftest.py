import hashlib
import json
from pathlib import Path

import pytest

from tests.support.archives import untarred, unzip

FIXTURES = untarred(Path(__file__).with_name("fixtures.tar.xz").read_bytes())
EXPECTED = json.loads(FIXTURES["expected.json"])


def members(run):
    prefix = run + "/"
    return {name[len(prefix) :]: data for name, data in FIXTURES.items() if name.startswith(prefix)}


def digest(tensor):
    data = tensor.raw().tobytes()
    return [tensor.torch_dtype, list(tensor.shape), hashlib.sha256(data).hexdigest()[:12]]


def digests(checkpoint):
    return {name: digest(tensor) for name, tensor in checkpoint.items()}


@pytest.fixture
def run(tmp_path):
    """Gives a fresh copy of one of the folders that make_fixtures.py wrote."""

    def copy(name, to=None):
        folder = tmp_path / (to or name)
        folder.mkdir(parents=True, exist_ok=True)
        unzip(members(name), folder)
        return folder

    return copy
