"""Transformers and PEFT load what we write, for a tiny whole model of each family."""

import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from moe_jax import MoE, save_adapter, save_pretrained
from tests.checkpoints.folders import FIXTURES
from tests.layers import relative_error

pytestmark = pytest.mark.real_model

NAMES = sorted(folder.name for folder in FIXTURES.iterdir())

# With a `quantization_config`, transformers raises at other tensors of these models.
FAIL_IF_QUANTIZED = ("deepseek_ocr2", "unlimited_ocr")
FAIL_IF_PACKED = ("bailing_hybrid", "glm5_next", "kimi_linear", "minimax_m3_vl")
FAIL_ON_A_GPU = ("lfm2_moe", "nemotron_h")  # Its fp8 experts find no activation in these configs.

call = jax.jit(lambda layer, x, ids: layer(x, token_ids=ids))


@pytest.fixture(scope="module", params=NAMES)
def tiny(request):
    import torch  # Not at the top: collecting these tests must work without it.

    from tests.real_model.tiny_models import TinyModel

    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        yield TinyModel.make(request.param, Path(folder))


@pytest.fixture(scope="module")
def layers(tiny):
    return {n: MoE.from_pretrained(tiny.folder, layer=n) for n in tiny.layers}


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as parent:  # Some of the vision towers are large.
        yield Path(parent) / "new"


def randomized(layer, kind):
    layer, rng = nnx.clone(layer), np.random.default_rng(0)
    draw = lambda old: 0.1 * rng.standard_normal(old.shape, np.float32)  # noqa: E731
    nnx.update(layer, jax.tree.map(draw, nnx.state(layer, kind)))
    return layer


def assert_same_outputs(tiny, model, layers):
    for number, layer in layers.items():
        y = call(layer, tiny.x.numpy(), tiny.token_ids.int().numpy())
        assert relative_error(y, tiny.output(model, number)) < 1e-4


def save_or_skip(tiny, layers, folder, *, despite="no such words"):
    """The manual lists what transformers cannot load."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        save_pretrained(layers, folder, base=tiny.folder)
    causes = [str(it.message) for it in caught if "Transformers may" in str(it.message)]
    if causes and despite not in causes[0]:
        pytest.skip(causes[0])
    if tiny.case.model_type in FAIL_IF_QUANTIZED:
        pytest.skip("transformers loads this family only in floats")


def test_floats(tiny, layers, folder):
    new = {tiny.case.layer: randomized(layers[tiny.case.layer], nnx.Param)}
    save_pretrained(new, folder, base=tiny.folder)
    assert_same_outputs(tiny, tiny.load(folder), layers | new)


@pytest.mark.parametrize(
    ("scheme", "every_layer"),
    [("fp8_block", False), ("fp8_channel", False), ("int4_w4a16", True), ("mxfp4", True)],
)
def test_quantised_experts(tiny, layers, scheme, every_layer, folder):
    if every_layer and tiny.case.model_type in FAIL_IF_PACKED:
        pytest.skip("transformers loads no packed experts in this family")
    new = {
        n: it.quantized(scheme) for n, it in layers.items() if every_layer or n == tiny.case.layer
    }
    save_or_skip(tiny, new, folder)
    floats = {number: layer.dequantized() for number, layer in new.items()}
    assert_same_outputs(tiny, tiny.load(folder), layers | floats)


def test_on_a_gpu_just_the_fp8_modules_would_be_replaced(tiny, layers, folder, monkeypatch):
    """There transformers keeps the codes, and goes by `modules_to_not_convert`."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    if tiny.case.model_type in FAIL_ON_A_GPU:
        pytest.skip("transformers only dequantises fp8 in this family")
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    layer = layers[tiny.case.layer].quantized("fp8_block")
    save_or_skip(tiny, {tiny.case.layer: layer}, folder, despite="only on a GPU")

    held = dict(tiny.load(folder, as_stored=True).named_parameters())
    (name,) = [name for name in held if name.endswith(".experts.down_proj_scale_inv")]
    scales = held[name].repeat_interleave(128, 1).repeat_interleave(128, 2)
    w2 = held[name.removesuffix("_scale_inv")].float() * scales
    np.testing.assert_allclose(w2, layer.experts.w2.to_dense(), rtol=1e-6)


def test_an_adapter(tiny, layers, folder):
    import peft

    if tiny.case.model_type in ("dbrx", "diffusion_gemma"):
        pytest.skip("PEFT cannot adapt its experts")
    number = tiny.case.layer
    layer = randomized(layers[number].with_lora(2, alpha=5, rngs=nnx.Rngs(0)), nnx.LoRAParam)
    save_adapter({number: layer}, folder, base=tiny.folder)

    model = peft.PeftModel.from_pretrained(tiny.load(tiny.folder), folder).get_base_model()
    assert_same_outputs(tiny, model, layers | {number: layer.merged()})
    again = MoE.from_pretrained(tiny.folder, layer=number, adapter=folder)
    assert_same_outputs(tiny, model, {number: again.merged()})
