"""Merge a LoRA that peft saved into a checkpoint of any size, as `merge_and_unload()` does.

    python examples/merge_lora.py base.pt adapter/ merged.pt

The base must have the names of the model that the adapter was trained on. peft records one
`fan_in_fan_out` for all layers, so the adapted ones must all be kept the same way round. A setting
or a tensor that is not known here, such as DoRA's or those of `modules_to_save`, is refused.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np

import ptfmt
from ptfmt import lazy

# The settings of adapter_config.json that are followed here, and those that change no weight.
APPLIED = [
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "fan_in_fan_out",
]
NO_EFFECT = [
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "exclude_modules",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "target_modules",
    "task_type",
]


def read_config(folder):
    config = json.loads(Path(folder, "adapter_config.json").read_bytes())
    unknown = [key for key, value in config.items() if value and key not in APPLIED + NO_EFFECT]
    if config["peft_type"] != "LORA":
        unknown.append("peft_type")
    if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
        unknown.append("init_lora_weights")  # PiSSA and its kin change the base weights too.
    if unknown:
        raise ValueError(f"cannot merge an adapter with {unknown}")
    return config


def setting(config, layer, patterns, default):
    for pattern, value in (config.get(patterns) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return value
    return config[default]


def add_product(weight, left, right, scale):
    """The adapter is small, so it is held whole, and any block of its product is made as needed."""

    def product(slices):
        rows, columns = slices
        return left[rows] @ right[:, columns] * np.float32(scale)

    change = lazy.from_function(product, (len(left), right.shape[1]), "float32")
    total = lazy.elementwise(np.add, lazy.astype(weight, "float32"), change)
    return lazy.astype(total, weight.dtype)


def merge_lora(base, folder):
    config, merged = read_config(folder), dict(base)
    adapter = ptfmt.load(Path(folder, "adapter_model.safetensors"))
    for layer in re.findall(r"^base_model\.model\.(.*)\.lora_A\.weight$", "\n".join(adapter), re.M):
        a = adapter.pop(f"base_model.model.{layer}.lora_A.weight").astype(np.float32)
        b = adapter.pop(f"base_model.model.{layer}.lora_B.weight").astype(np.float32)
        rank = setting(config, layer, "rank_pattern", "r")
        alpha = setting(config, layer, "alpha_pattern", "lora_alpha")
        scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
        # GPT-2 keeps a weight as (in, out), where a Linear layer has (out, in).
        left, right = (a.T, b.T) if config["fan_in_fan_out"] else (b, a)
        weight = base[f"{layer}.weight"]
        fits = weight.shape == (len(left), right.shape[1]) and len(a) == rank
        if not fits or weight.torch_dtype not in ("float32", "float16", "bfloat16"):
            raise ValueError(f"the adapter does not fit {layer}, which is {weight}")
        merged[f"{layer}.weight"] = add_product(weight, left, right, scale)
    if adapter:
        raise ValueError(f"cannot merge {list(adapter)}")
    return merged


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("base")
    parser.add_argument("adapter", help="the folder with adapter_config.json")
    parser.add_argument("target")
    arguments = parser.parse_args()
    with ptfmt.open(arguments.base) as checkpoint:
        ptfmt.convert(merge_lora(checkpoint, arguments.adapter), arguments.target)
