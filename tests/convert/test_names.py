"""Stripping prefixes, renaming, and what is said of names."""

import os
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from tests.support.arrays import arange, ramp
from tests.support.costs import calls_in
from tests.support.saving import saved_at

REPORTED = Path(__file__).with_name("reported")


def names(cli, path):
    return [row[0] for row in cli("ls", path).rows]


@pytest.mark.parametrize("target", ["o.pt", "o.safetensors"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--strip-prefix module. --strip-prefix _orig_mod", ["h.0.w", "h.1.w", "b"]),
        ("--strip-prefix _orig_mod. --strip-prefix module.", ["_orig_mod.h.0.w", "h.1.w", "b"]),
        (r"--rename .*h\.(\d) layer\1 --rename layer L", ["L0.w", "L1.w", "module.b"]),
        ("--rename ^b bias --strip-prefix module --include *.b", ["bias"]),
    ],
)
def test_prefixes_and_then_rules_apply_in_order(cli, flags, expected, target):
    old = ["module._orig_mod.h.0.w", "_orig_mod.h.1.w", "module.b"]
    saved_at("m.pt", {name: ramp(1, start=n) for n, name in enumerate(old)})
    cli("convert", "m.pt", target, *flags.split())
    assert names(cli, target) == expected


@pytest.mark.parametrize("target", ["o.pt", "o.safetensors"])
def test_names_that_change_places(cli, target):
    rules = [("a", "t"), (re.compile("b"), "a"), ("t", "b")]
    ptfmt.convert({"a": ramp(1, start=1), "b": ramp(1, start=2)}, target, rename=rules)
    assert {name: array.item() for name, array in ptfmt.load(target).items()} == {"b": 1, "a": 2}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--rename", r"\d", "n"], "'w0' and 'w1' would have one name, 'wn'"),
        (["--rename", "w0", "w1"], "would have one name"),
        (["--rename", "(", "x"], "not a regular expression"),
        (["--rename", "z", r"\1"], "cannot replace"),
        (["--rename", "z", r"\g<x>"], "cannot replace"),
        (["--rename", "w0", ""], "nothing would be left"),
        (["--strip-prefix", "w", "--strip-prefix", "w"], "no name begins"),
        (["--rename", "z", "y"], "no name fits 'z'"),
        (["--rename", "w", "v", "--rename", "w", "u"], "no name fits 'w'"),
    ],
)
def test_names_that_cannot_be(cli, flags, words):
    saved_at("m.pt", {"w0": arange(1), "w1": arange(2)})
    assert words in cli("convert", "m.pt", "out/o.pt", *flags, status=2).err
    assert os.listdir() == ["m.pt"]


@pytest.mark.parametrize(
    "options", [{"rename": ("ab", "cd")}, {"rename": {"a": "b"}}, {"strip_prefix": [1]}]
)
def test_arguments_of_the_wrong_form(tmp_path, options):
    with pytest.raises(ptfmt.UnsupportedError, match="takes a"):
        ptfmt.convert({"a": arange(1)}, tmp_path / "o.pt", **options)


def test_a_compiled_models_names(cli):
    source = REPORTED / "compiled.ckpt"
    flags = ["--key", "state_dict", "--rename", r"_orig_mod\.", ""]
    cli("convert", source, "o.safetensors", *flags)
    written, state = ptfmt.load("o.safetensors"), ptfmt.load(source)["state_dict"]
    leaves = ["fc.weight", "fc.bias", "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"]
    assert list(written) == [f"model.{leaf}" for leaf in [*leaves, "bn.num_batches_tracked"]]
    assert [a.tolist() for a in written.values()] == [a.tolist() for a in state.values()]


@pytest.mark.parametrize("target", ["o.pt", "o.safetensors"])
def test_plain_values_that_are_excluded_are_listed_without_a_warning(cli, target):
    saved_at("m.pt", {"w": arange(1), "cfg": {"lr": 1}, "cfg_name": "x", "log": {"n": 1}})
    result = cli("convert", "m.pt", target, "--exclude", "cfg*", "--exclude", "log.n", "--json")
    assert result.json["excluded"] == ["cfg", "cfg_name", "log.n"]
    assert result.err == ""
    assert list(ptfmt.load(target)) == ["w"]


@pytest.mark.parametrize(
    ("target", "index"),
    [
        ("model.fp16.safetensors", "model.safetensors.index.fp16.json"),
        ("pytorch_model.ema.bin", "pytorch_model.bin.index.ema.json"),
    ],
)
def test_the_index_of_a_variant(cli, target, index):
    saved_at("m.pt", {"a": arange(4), "b": ramp(4)})
    assert cli("convert", "m.pt", f"whole/{target}").err == ""
    assert cli("convert", "m.pt", "llama-3.1.safetensors", "--max-shard-size", "16").err == ""
    assert repr(index) in cli("convert", "m.pt", target, "--max-shard-size", "16").err
    os.rename(f"{target}.index.json", index)
    cli("diff", "m.pt", index)


@pytest.mark.parametrize("option", ["include", "exclude", "keep"])
def test_listing_the_names_of_a_model_is_not_quadratic(tmp_path, option):
    def convert(count):
        tree = {f"layers.{n}": {"w": np.ones(1), "step": [n]} for n in range(count)}
        options = {option: [f"layers.{n}.w" for n in range(1, count)]}
        ptfmt.convert(tree, tmp_path / "o.pt", dtype="float32", **options)

    convert(2)
    assert calls_in(partial(convert, 200)) < 5 * calls_in(partial(convert, 50))


@pytest.mark.parametrize(
    ("key", "tree"),
    [
        ("q.weight", {"q.weight": ramp(2), "q.weight.absmax": ramp(1)}),
        ("m", {"m": {"a": ramp(2)}, "m.b": ramp(1)}),
    ],
)
def test_a_key_never_passes_over_a_name_that_goes_on_from_it(tmp_path, key, tree):
    with pytest.raises(ptfmt.UnsupportedError, match=r"also begins.*include="):
        ptfmt.convert(tree, tmp_path / "o.pt", key=key)
    with pytest.raises(ptfmt.UnsupportedError, match="also begins"):
        ptfmt.diff(tree, tree, key=key, both=True)
    assert ptfmt.convert(tree, tmp_path / "o.pt", include=key).tensors == 2


def test_a_prefix_that_is_a_whole_word_leaves_longer_words_alone(tmp_path):
    tree = {"model.a": ramp(2), "model_ema.a": ramp(3)}
    ptfmt.convert(tree, tmp_path / "o.pt", strip_prefix="model")
    assert list(ptfmt.load(tmp_path / "o.pt")) == ["a", "model_ema.a"]
