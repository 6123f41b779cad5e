"""Each test runs once for each release that is recorded."""

import pytest

from .releases import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param
