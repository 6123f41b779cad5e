import pytest

from tests.support.arrays import many_tensors
from tests.support.saving import saved


@pytest.fixture(scope="package")
def many():
    """20,000 tensors, the first of them large, and the file that holds them."""
    arrays = many_tensors(20_000)
    arrays["model.layers.0.weight"] = many_tensors(10_000)["model.layers.0.weight"].base
    return arrays, saved(arrays)
