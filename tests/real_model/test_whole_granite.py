"""The Flax Granite in notebooks/granite.py against transformers, from text to text."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]

TEXT = """The night train reached Trieste at 5:12, an hour late. Il pleuvait sur le quai.

def clamp(x, low, high):
    return max(low, min(x, high))

A square whose side is 9 cm has an area of 81 cm²."""
NEW_TOKENS = 16
UNFINISHED = "A lighthouse is a tower that"
QUESTION = (
    "<|start_of_role|>user<|end_of_role|>Name the capital of Norway in one word.<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>"
)


@pytest.fixture(scope="module")
def expected():
    """What transformers gives in float32. Its model is freed before ours is loaded."""
    # Not at the top: collecting these tests must work without these packages.
    import torch
    import transformers

    from notebooks.granite import MODEL

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def continuation(prompt):
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :])

    texts = {prompt: continuation(prompt) for prompt in (UNFINISHED, QUESTION)}
    ids = []
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(
            lambda router, inputs, outputs: ids.append(outputs[2].numpy())
        )
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model(tokens).logits[0].numpy()
    return types.SimpleNamespace(tokens=tokens[0].numpy(), logits=logits, ids=ids, texts=texts)


@pytest.fixture(scope="module")
def model(expected):
    from notebooks.granite import Granite

    # By default a GPU multiplies float32 matrices with fewer bits.
    with jax.default_matmul_precision("highest"):
        yield Granite(jnp.float32)


@pytest.fixture(scope="module")
def output(model):
    return model(model.encode(TEXT))


def token_errors(logits, expected):
    return np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def test_text_becomes_the_same_tokens(model, expected):
    np.testing.assert_array_equal(model.encode(TEXT), expected.tokens)


def test_float32_logits_match(output, expected):
    errors = token_errors(output[0], expected.logits)

    print(f"worst relative error of {len(errors)} tokens: {errors.max():.2e}")
    assert errors.max() < 1e-4


def test_every_layer_picks_the_same_experts(output, expected):
    ids = [routing.ids for routing in output[1]]

    np.testing.assert_array_equal(np.sort(ids), np.sort(expected.ids))


def test_greedy_text_is_the_same(model, expected):
    text = model.generate(UNFINISHED, NEW_TOKENS)

    print(repr(text))
    assert text == expected.texts[UNFINISHED]


def test_generation_stops_at_the_end_of_text(model, expected):
    text = model.generate(QUESTION, NEW_TOKENS)

    print(repr(text))
    assert text + "<|end_of_text|>" == expected.texts[QUESTION]


def test_quantising_moves_the_logits_a_little_and_spares_the_original(model, output):
    tokens = model.encode(TEXT)

    logits, _ = model.quantized("int8_w8a16")(tokens)

    error = np.median(token_errors(logits, output[0]))
    print(f"median relative error: {error:.2e}")
    assert 1e-4 < error < 0.1
    np.testing.assert_array_equal(model(tokens)[0], output[0])


def test_an_empty_prompt_is_refused(model):
    with pytest.raises(ValueError, match="at least one token"):
        model.generate("")
