import warnings

import pytest


@pytest.fixture(autouse=True)
def _only_torch_may_warn():
    """torch calls most of these kinds beta, prototype or deprecated. ptfmt must say nothing."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", module="ptfmt|numpy")
        yield
