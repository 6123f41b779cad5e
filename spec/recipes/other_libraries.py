"""Calls that dill and Ascend's torch_npu put into checkpoints, spelled without either."""

import numpy as np

from .tools import Call, broken, derived, ramp, respelled, save, view


def calling(module, name, *arguments):
    """A file whose one item is that call. Another function is pickled, and then renamed."""
    data = save({"x": Call(divmod, *arguments)})
    return respelled(data, b"c__builtin__\ndivmod\n", f"c{module}\n{name}\n".encode())


def valid():
    part = ramp(3, 4)[1:, ::2]
    _, arguments, _ = view(part, 4, (2, 2), (4, 2)).reduced
    data = calling("torch_npu.utils.storage", "_rebuild_npu_tensor", *arguments, 2)
    yield derived("npu_tensor", "Saved from an Ascend device.", data, {"x": part})
    array = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    data = calling("dill._dill", "_create_array", *array.__reduce__(), None)
    yield derived("dill_array", "A numpy array, as dill saves it.", data, {"x": array})
    data = calling("dill._dill", "_eval_repr", "range(1, 7, 2)")
    yield derived("dill_range", "A range, as dill saves it.", data, {"x": range(1, 7, 2)})
    data = save({"x": Call(set, [3])})
    spelling = b"cdill._dill\n_load_type\nX\3\0\0\0set\x85R"
    data = respelled(data, b"c__builtin__\nset\n", spelling)
    yield derived("dill_set", "A set, whose type dill names by a call.", data, {"x": {3}})


def invalid():
    _, arguments, _ = view(ramp(2), 0, (3,), (1,)).reduced
    data = calling("torch_npu.utils.storage", "_rebuild_npu_tensor", *arguments, 2)
    yield broken("npu_overrun", "This view is checked too.", data)
