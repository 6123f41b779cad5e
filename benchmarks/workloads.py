"""The checkpoints that the benchmarks read and write, as dicts of numpy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

State = dict[str, np.ndarray[Any, Any]]
REAL_MODEL = "openai-community/gpt2"


def many(count: int = 20_000) -> State:
    """Small float32 tensors of 1 to 3 dimensions of 1 to 16 each: about 3,600 shapes, 18 MiB."""
    random = np.random.default_rng(0)
    shapes = (random.integers(1, 17, random.integers(1, 4)) for _ in range(count))
    return {
        f"layers.{n // 10}.block.{n % 10}.weight": random.random(shape, np.float32)
        for n, shape in enumerate(shapes)
    }


def large(count: int = 64) -> State:
    """Float32 matrices of 16 MiB each."""
    random = np.random.default_rng(0)
    return {f"layers.{n}.weight": random.random((2048, 2048), np.float32) for n in range(count)}


def real_model() -> State:
    """GPT-2's weights, from the Hugging Face Hub: 160 tensors, 523 MiB."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    state: State = load_file(hf_hub_download(REAL_MODEL, "model.safetensors"))
    return state
