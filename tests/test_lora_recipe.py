"""The manual's recipe for merging a LoRA gives the weights of peft's own merge."""

import runpy
import sys

import pytest

import ptfmt
from tests.support.cases import ROOT

EXAMPLE = str(ROOT / "examples" / "merge_lora.py")

pytestmark = [
    pytest.mark.needs("peft", "transformers"),
    pytest.mark.torch,
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


@pytest.fixture(scope="module")
def merge_lora():
    return runpy.run_path(EXAMPLE)["merge_lora"]


def gpt2(torch):
    """Its attention's `c_proj` is square, so a transposed update would fit."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    return GPT2LMHeadModel(config), ["c_attn", "c_proj"]


def linear(torch):
    def block():
        layers = {"c_attn": torch.nn.Linear(8, 24), "c_proj": torch.nn.Linear(8, 8)}
        return torch.nn.ModuleDict({**layers, "norm": torch.nn.LayerNorm(8)})

    blocks = torch.nn.ModuleList([block(), block()])
    return torch.nn.ModuleDict({"h": blocks}), ["c_attn", "c_proj"]


@pytest.fixture
def adapt(torch, tmp_path, monkeypatch):
    """Saves a random model and a random adapter for it, and gives peft's model."""
    # Not the variable, which huggingface_hub would keep for all later tests.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    import peft

    def adapt(make_model, dtype=torch.float32, **settings):
        torch.manual_seed(0)
        model, targets = make_model(torch)
        torch.save(model.to(dtype).state_dict(), "base.pt")
        defaults = {"r": 2, "lora_alpha": 6, "target_modules": targets, "init_lora_weights": False}
        adapted = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
        adapted.save_pretrained("adapter", save_embedding_layers=False)
        return adapted

    return adapt


@pytest.mark.parametrize("make_model", [gpt2, linear])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {"c_proj": 4, "attn": 7}, "alpha_pattern": {r"h\.1\..*": 3, "c_attn": 20}},
        {"use_rslora": True, "rank_pattern": {"c_attn": 5}, "lora_dropout": 0.1},
    ],
    ids=["plain", "rslora", "patterns", "both"],
)
def test_the_weights_are_pefts(make_model, dtype, settings, adapt, monkeypatch, torch):
    adapted = adapt(make_model, getattr(torch, dtype), **settings)
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "base.pt", "adapter", "merged.pt"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    merged = torch.load("merged.pt")
    torch.testing.assert_close(merged, dict(adapted.merge_and_unload().state_dict()))
    changed = [name for name, t in torch.load("base.pt").items() if not t.equal(merged[name])]
    assert len(changed) >= 4


@pytest.mark.parametrize(
    "make_model, settings, cause",
    [
        (linear, {"use_dora": True}, "use_dora"),
        (linear, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        (linear, {"modules_to_save": ["norm"]}, "modules_to_save"),
        (linear, {"lora_bias": True}, "lora_bias"),
        (linear, {"bias": "all"}, r"norm\.bias"),
        (gpt2, {"target_modules": ["wpe"]}, "lora_embedding_A"),
        (gpt2, {"target_modules": ["c_attn", "lm_head"]}, "does not fit"),
    ],
)
def test_what_it_cannot_merge_is_refused(make_model, settings, cause, adapt, merge_lora):
    adapt(make_model, **settings)
    with ptfmt.open("base.pt") as base, pytest.raises(ValueError, match=cause):
        merge_lora(base, "adapter")
