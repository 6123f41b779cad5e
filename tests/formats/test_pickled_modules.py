"""The names of the tensors in whole modules, quantized or not."""

import ptfmt

from .samples import FILES, MODEL, names


def test_a_scripted_quantized_module():
    assert names(FILES / "scripted_quantized.pt") == ["conv.weight", "conv.bias"]


def test_a_module_with_extras(cli):
    path = FILES / "module_with_extras.pt"
    assert names(path)[: len(MODEL)] == [f"ema.{key}" for key in MODEL]
    cli("convert", path, "out.pt", "--key", "ema", "--state-dict")
    assert list(ptfmt.load("out.pt")) == MODEL


def test_a_quantized_state_dict():
    packed = ["fc._packed_params._packed_params.0", "fc._packed_params._packed_params.1"]
    assert names(FILES / "quant_linear.pt")[:4] == ["fc.scale", "fc.zero_point", *packed]
