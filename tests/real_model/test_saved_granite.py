"""Real Granite, written by us and loaded by transformers and PEFT, and the other way round.

Only one model is held at a time.
"""

import filecmp
import gc
import tempfile
import types
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax import MoE, save_adapter, save_pretrained
from tests.real_model.test_whole_granite import TEXT, token_errors

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TUNED = (0, 11, 23)


@pytest.fixture(scope="module")
def root():
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep these gigabytes.
        yield Path(folder)


def their_logits(folder, adapt=lambda model: model):
    import torch  # Not at the top: collecting these tests must work without it.
    import transformers

    gc.collect()
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return adapt(model).eval()(tokens).logits[0].numpy()


@pytest.fixture(scope="module")
def pefts(root):
    """The logits of an adapter that PEFT has made and saved."""
    import peft
    import torch

    def adapt(model):
        torch.manual_seed(0)
        stacks = [
            f"{n}.block_sparse_moe.experts.{it}_proj" for n in TUNED for it in ("gate_up", "down")
        ]
        patterns = {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"layers\.11\..*": 3}}
        config = peft.LoraConfig(
            r=4, target_modules=[], target_parameters=stacks, use_rslora=True, **patterns
        )
        model = peft.get_peft_model(model, config)
        for name, factor in model.named_parameters():
            if "lora_B" in name:
                factor.normal_(std=0.02)
        model.save_pretrained(root / "pefts")
        return model

    return their_logits(MODEL, adapt)


@pytest.fixture(scope="module")
def ours(root, pefts):
    """Our logits: plain, with PEFT's adapter, and with factors of our own, which are saved."""
    from notebooks.granite import Granite

    gc.collect()
    model, rng = Granite(jnp.float32), np.random.default_rng(0)

    def logits(layers):
        for number, layer in layers.items():
            model.blocks[number].moe = layer
        with jax.default_matmul_precision("highest"):
            return np.asarray(model(model.encode(TEXT))[0])

    plain = logits({})
    options = {"adapter": root / "pefts", "dtype": jnp.float32}
    adapted = logits({n: MoE.from_pretrained(MODEL, layer=n, **options) for n in TUNED})

    layers = {}
    for n in TUNED:
        layer = layers[n] = (
            model.blocks[n].moe.with_adapter(None).with_lora(4, alpha=8, rngs=nnx.Rngs(n))
        )
        for b in layer.lora_up_b, layer.lora_down_b:
            b.set_value(jnp.asarray(0.02 * rng.standard_normal(b.shape, np.float32)))
    save_adapter(layers, root / "adapter", base=MODEL)
    save_pretrained({n: layer.merged() for n, layer in layers.items()}, root / "merged", base=MODEL)
    return types.SimpleNamespace(plain=plain, adapted=adapted, tuned=logits(layers))


def assert_same_logits(logits, expected, plain):
    error, effect = token_errors(logits, expected).max(), np.median(token_errors(plain, expected))
    print(f"worst relative error of a token: {error:.2e}; the factors' median effect: {effect:.2e}")
    assert error < 1e-4 and effect > 1e-2


def test_pefts_adapter_gives_pefts_logits(ours, pefts):
    assert_same_logits(ours.adapted, pefts, ours.plain)


def test_transformers_loads_our_checkpoint(ours, root):
    assert_same_logits(their_logits(root / "merged"), ours.tuned, ours.plain)


def test_peft_loads_our_adapter(ours, root):
    import peft

    logits = their_logits(
        MODEL, lambda model: peft.PeftModel.from_pretrained(model, root / "adapter")
    )
    assert_same_logits(logits, ours.tuned, ours.plain)


def test_unchanged_layers_give_the_published_files(root):
    layers = {n: MoE.from_pretrained(MODEL, layer=n, dtype=jnp.float32) for n in TUNED}
    save_pretrained(layers, root / "same", base=MODEL)
    published = Path(huggingface_hub.snapshot_download(MODEL))
    names = sorted(path.name for path in published.iterdir())
    assert filecmp.cmpfiles(published, root / "same", names, shallow=False) == (names, [], [])
