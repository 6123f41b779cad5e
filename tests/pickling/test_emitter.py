"""What the emitter writes in one step, against Python's own pickler and against torch."""

import io
import pickle
import zipfile
from collections import OrderedDict

import numpy as np
import pytest

import ptfmt
from tests.support.saving import saved, torch_saved
from tests.support.strategies import FULL_MEMO

EDGES = [0, 255, 256, 65535, 65536, -1, 2**31 - 1, 2**31, -(2**31) - 1, 2**2039 - 1, -(2**2039)]
NUMBERS = [*EDGES, 0.5, -0.0, float("nan"), float("inf"), True, False, None]


def pickle_of(obj):
    return zipfile.ZipFile(io.BytesIO(saved(obj))).read("archive/data.pkl")


@pytest.mark.parametrize("count", [2, 7, 8, 9, 999, 1008])
@pytest.mark.parametrize("items", [NUMBERS, EDGES[:-1], [0.25], [True], [*NUMBERS[:-8], "a", []]])
def test_runs_of_numbers(items, count):
    values = (items * count)[:count]
    obj = [values, dict(enumerate(values)), OrderedDict(enumerate(values)), tuple(values)]
    assert pickle_of(obj) == pickle.dumps(obj, 2)


@pytest.mark.parametrize("others", [[1] * 20, [0.5] * 20])
@pytest.mark.parametrize("value", [2**2039, -(2**2039) - 1], ids=["high", "low"])
def test_an_integer_that_is_too_long_is_refused_in_a_run(others, value):
    with pytest.raises(ptfmt.UnsupportedError, match=r"obj\['a'\]\[20\].*cannot load"):
        saved({"a": [*others, value]})


@pytest.mark.parametrize("before", [None, FULL_MEMO], ids=["short memo", "long memo"])
def test_strings_and_small_dicts(before):
    texts = ["", "é", "\ud800", *("\U0001f600" * length for length in (1, 127, 128, 129))]
    tables = [dict.fromkeys(texts[:count], texts) for count in range(4)]
    obj = [before, texts, tables, tables[0], tables[2], {str(n): n for n in range(999)}]
    assert pickle_of(obj) == pickle.dumps(obj, 2)


@pytest.mark.parametrize("before", [None, FULL_MEMO], ids=["short memo", "long memo"])
def test_arrays_are_tied_however_their_address_is_found(before):
    whole = np.arange(8, dtype=np.float32)
    frozen = whole[:4]
    frozen.flags.writeable = False
    layout = ptfmt.plan([before, whole[4:], whole[:4], frozen, whole[4:]])
    records = [place.record for place in layout.tensors.values()]
    assert records == ["data/0", "data/1", "data/1", "data/0"]


@pytest.mark.torch
@pytest.mark.parametrize("dtype", ["float32", "float8_e5m2"])
def test_plain_tensors_on_both_sides_of_the_short_memo(torch, dtype):
    def family():
        whole = torch.ones(6).to(getattr(torch, dtype))
        return [whole, whole[1:], torch.nn.Parameter(whole.clone()), whole[0].clone(), whole]

    for padding in range(200, 260):
        obj = [[[] for _ in range(padding)], family(), family(), family()]
        assert saved(obj) == torch_saved(torch, obj)


@pytest.mark.torch
@pytest.mark.parametrize("parameter", [False, True])
@pytest.mark.parametrize("tag", ["cpu", "cuda:1"])
def test_a_template_serves_tensors_of_any_geometry(torch, monkeypatch, tag, parameter):
    if tag != "cpu":  # torch makes such a tag anew for each use.
        monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: tag[:4] + tag[4:])
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    shapes = [(2,), (300,), (), (70_000,), (0, 2), (ord("Q"),), (1, 2, 3, 4), (), (2, 3)]
    tensors = [torch.ones(shape) for shape in shapes * 2]
    tensors += [torch.ones(400)[300:], torch.ones(2, 3).t(), torch.ones(1).expand(5, 5)]
    obj = [FULL_MEMO, list(map(torch.nn.Parameter, tensors)) if parameter else tensors]
    assert saved(obj, whole_storages=True) == torch_saved(torch, obj)
