"""`save_pretrained` in floats, and what it does with files."""

import errno
import json
import signal
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax import LoRA, MoE, save_pretrained
from moe_jax.checkpoints import held, shards
from moe_jax.lora import Adapters
from moe_jax.nn.adapters import with_adapters
from moe_jax.parallel import Placement
from tests.checkpoints import hub
from tests.checkpoints.folders import (
    INDEX,
    NAMES,
    Checkpoint,
    contents,
    load_tensors,
    tensors_in,
)
from tests.limits import disk_with_room_for

ROUTER, EXPERT = "model.layers.3.mlp.gate.weight", "model.layers.3.mlp.experts.7.up_proj.weight"
LORA = LoRA(*(np.ones((12, *it), "f4") for it in [(1, 16), (2, 4, 1), (1, 4), (16, 1)]))


def changed(layer, change=np.negative):
    """With every float changed, and in host memory."""
    is_float = lambda array: jnp.issubdtype(array.dtype, jnp.floating)  # noqa: E731
    return jax.tree.map(lambda a: change(np.asarray(a)) if is_float(a) else a, layer)


def assert_negated(folder, original):
    written = tensors_in(folder)
    assert written.keys() == original.keys()
    for name, old in original.items():
        is_kept = old.dtype.kind == "i" or name.endswith(("embed_tokens.weight", "head.weight"))
        np.testing.assert_array_equal(written[name], old if is_kept else -old, err_msg=name)
        assert written[name].dtype == old.dtype or written[name].dtype == np.float32


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """In three shards, of which one has nothing of the layer, and with other files."""
    checkpoint = Checkpoint.named("deepseek_v3")
    checkpoint.tensors["model.embed_tokens.weight"] = np.ones((20, 16), np.float32)
    checkpoint.tensors["lm_head.weight"] = np.arange(5, dtype=np.float16)

    def shard_of(name):
        return f"{'a' if 'embed' in name else 'b' if '.1' in name else 'c'}.safetensors"

    folder = checkpoint.save(tmp_path_factory.mktemp("base") / "model", shard_of)
    (folder / "templates").mkdir()
    (folder / "templates" / "chat.jinja").write_bytes(b"\xef\xbb\xbf{{ text }}\r\n")
    (folder.parent / "blob").write_text("{}")
    (folder / "tokenizer.json").symlink_to(folder.parent / "blob")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


@pytest.fixture(scope="module")
def layer(base):
    return MoE.from_pretrained(base, layer=3)


@pytest.mark.parametrize("name", NAMES)
def test_every_value_goes_back_where_it_came_from(name, tmp_path):
    checkpoint = Checkpoint.named(name)
    layer = changed(checkpoint.load(tmp_path / "base"))
    save_pretrained({checkpoint.layer: layer}, tmp_path / "new", base=tmp_path / "base")
    assert_negated(tmp_path / "new", checkpoint.tensors)


@pytest.mark.parametrize("dtype", [None, jnp.float32])
def test_an_unchanged_layer_gives_the_very_same_files(base, dtype, tmp_path):
    layer = MoE.from_pretrained(base, layer=3, dtype=dtype)
    save_pretrained({3: layer}, tmp_path / "a" / "new", base=base)
    assert contents(tmp_path / "a" / "new") == contents(base)
    assert not (tmp_path / "a" / "new" / "tokenizer.json").is_symlink()


def test_changed_floats_keep_every_bit_unless_a_dtype_is_given(base, layer, tmp_path):
    third = changed(layer, lambda array: array.astype(np.float32) / 3)
    old = {name: array.astype(np.float32) / 3 for name, array in tensors_in(base).items()}
    for dtype in None, jnp.bfloat16:
        folder = tmp_path / str(dtype is None)
        save_pretrained({3: third}, folder, base=base, dtype=dtype)

        new, index = tensors_in(folder), json.loads((folder / INDEX).read_bytes())
        np.testing.assert_array_equal(new[EXPERT], old[EXPERT].astype(dtype or "f4"), strict=True)
        for name in ROUTER, ROUTER.replace("weight", "e_score_correction_bias"):
            np.testing.assert_array_equal(new[name], old[name], strict=True)
        assert index["metadata"]["total_size"] == sum(array.nbytes for array in new.values())
        assert all(name in load_tensors(folder / it) for name, it in index["weight_map"].items())


def test_a_prepared_layer_with_a_placement_on_a_mesh(base, tmp_path):
    mesh = jax.make_mesh((2, 2, 2), ("data", "expert", "tensor"))
    options = {"dtype": jnp.bfloat16, "param_dtype": jnp.float32, "fsdp_axis": "data"}
    layer = MoE.from_pretrained(base, layer=3, mesh=mesh, **options)
    layer = jax.tree.map(lambda a: jax.device_put(-np.asarray(a), a.sharding), layer)
    layer = layer.with_placement(Placement.of(np.arange(14)[::-1] % 12, 12)).prepared()
    with jax.set_mesh(mesh):
        save_pretrained({3: layer}, tmp_path / "new", base=base)
    assert_negated(tmp_path / "new", tensors_in(base))


def test_a_hash_table_and_a_draft_layer(tmp_path):
    hashed = Checkpoint.named("deepseek_v4_hash")
    layer = hashed.load(tmp_path / "base")
    layer.hash_table.set_value(11 - layer.hash_table.get_value())
    save_pretrained({2: layer}, tmp_path / "new", base=tmp_path / "base")
    name = "model.layers.2.ffn.gate.tid2eid"
    np.testing.assert_array_equal(
        tensors_in(tmp_path / "new")[name], 11 - hashed.tensors[name], strict=True
    )

    draft = Checkpoint.named("qwen3_next")
    draft.tensors = {
        k.replace("model.layers.1", "mtp.layers.0"): v for k, v in draft.tensors.items()
    }
    layer = changed(draft.load(tmp_path / "draft", layer=4))
    save_pretrained({4: layer}, tmp_path / "new draft", base=tmp_path / "draft")
    assert_negated(tmp_path / "new draft", draft.tensors)


def test_from_the_hub(layer, tmp_path, monkeypatch):
    checkpoint = Checkpoint.named("deepseek_v3")
    served = checkpoint.save(hub.serve(tmp_path, monkeypatch).folder)
    (served / "tokenizer.json").write_text("{}")
    save_pretrained({3: changed(layer)}, tmp_path / "new", base=hub.MODEL)
    assert contents(tmp_path / "new").keys() == contents(served).keys()
    assert_negated(tmp_path / "new", checkpoint.tensors)


def test_other_copies_of_the_weights_are_left_out_aloud(layer, tmp_path):
    base = Checkpoint.named("deepseek_v3").save(tmp_path / "base")
    (base / ".git").mkdir()
    for name in "pytorch_model.bin", "consolidated.safetensors", ".git/HEAD", "README.md":
        (base / name).write_text("old")
    with pytest.warns(UserWarning, match="consolidated.safetensors, pytorch_model.bin"):
        save_pretrained({3: layer}, tmp_path / "new", base=base)
    assert set(contents(tmp_path / "new")) == {"README.md", "config.json", "model.safetensors"}


def test_a_link_to_a_folder_is_left_out_aloud(layer, tmp_path):
    base = Checkpoint.named("deepseek_v3").save(tmp_path / "base")
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/chat.jinja").write_text("old")
    (base / "templates").symlink_to(tmp_path / "templates")
    with pytest.warns(UserWarning, match="templates is a link to a folder"):
        save_pretrained({3: layer}, tmp_path / "new", base=base)
    assert set(contents(tmp_path / "new")) == {"config.json", "model.safetensors"}


def test_an_index_may_spell_one_shard_in_two_ways(layer, tmp_path):
    checkpoint = Checkpoint.named("deepseek_v3")
    base = checkpoint.save(tmp_path / "base", lambda name: "a.safetensors")
    shards = {name: "./" * (i % 2) + "a.safetensors" for i, name in enumerate(checkpoint.tensors)}
    (base / INDEX).write_text(json.dumps({"weight_map": shards}))
    save_pretrained({3: changed(layer)}, tmp_path / "new", base=base)
    assert_negated(tmp_path / "new", checkpoint.tensors)


def test_memory_holds_a_few_experts_and_a_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_CHUNK", 2**16)
    checkpoint, zeros = Checkpoint.named("granitemoe"), lambda *shape: np.zeros(shape, np.float32)
    checkpoint.config |= {"num_local_experts": 64, "hidden_size": 128, "intermediate_size": 64}
    block = "model.layers.1.block_sparse_moe."
    checkpoint.tensors = {
        "lm_head.weight": zeros(2**20),
        f"{block}router.layer.weight": zeros(64, 128),
        f"{block}input_linear.weight": zeros(64, 128, 128),
        f"{block}output_linear.weight": zeros(64, 128, 64),
    }
    layer = changed(checkpoint.load(tmp_path / "base"), np.ones_like)
    tracemalloc.start()
    save_pretrained({1: layer}, tmp_path / "new", base=tmp_path / "base")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20 < (tmp_path / "new" / "model.safetensors").stat().st_size / 8


def test_a_full_disk_leaves_nothing(base, layer, tmp_path):
    with disk_with_room_for(3000), pytest.raises(OSError, match=r"Cannot write .*new") as error:
        save_pretrained({3: changed(layer)}, tmp_path / "new", base=base)
    assert error.value.errno == errno.EFBIG
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing(base, layer, number, tmp_path, monkeypatch):
    parts, seen, raised = held.Held.parts, [], []

    def interrupted(self):
        seen.extend(path.name for path in tmp_path.rglob("*"))
        if seen:
            # A process that was started in the background has no handler for Ctrl-C.
            is_ctrl_c = number == signal.SIGINT
            (signal.default_int_handler if is_ctrl_c else signal.getsignal(number))(number, None)
        return parts(self)

    monkeypatch.setattr(held.Held, "parts", interrupted)
    monkeypatch.setattr(signal, "raise_signal", raised.append)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        save_pretrained({3: changed(layer)}, tmp_path / "new", base=base)

    assert not list(tmp_path.iterdir())
    assert "b.safetensors" in seen and not {"config.json", "new"} & set(seen)  # After a crash.
    assert raised == [signal.SIGTERM] * (number == signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_nothing_that_exists_is_touched(base, layer, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "broken").symlink_to(tmp_path / "nowhere")
    (tmp_path / "link").symlink_to(base)
    for folder in base, *tmp_path.iterdir():
        with pytest.raises(FileExistsError, match="never overwritten"):
            save_pretrained({3: layer}, folder, base=base)
    with pytest.raises(ValueError, match="must not change"):
        save_pretrained({3: layer}, tmp_path / "link" / "deep" / "new", base=base)
    assert (tmp_path / "file").read_text() == "mine" and len(list(tmp_path.iterdir())) == 4


def having(**attributes):
    def edit(layer):
        layer = nnx.clone(layer)
        for name, value in attributes.items():
            setattr(layer, name, value)
        return {3: layer}

    return edit


@pytest.mark.parametrize(
    ("layers", "complaint"),
    [
        (having(top_k=2), "its top_k is 2, not 3"),
        (having(activation="gelu"), "its activation is .*gelu"),
        (having(selection_bias=None), r"its selection_bias is None, not \(12,\)"),
        (having(router_bias=nnx.data(nnx.Param(np.zeros(12)))), "its router_bias is .*, not None"),
        (having(scheme="fp8_block"), r"layer.quantized\('fp8_block'\)"),
        (lambda layer: {3: with_adapters(layer, Adapters(LORA, None))}, r"layer.merged\(\)"),
        (lambda layer: {0: layer}, "Layer 0 is dense"),
        (lambda layer: {"3": layer}, "must be an int"),
        (lambda layer: [layer], "must be a dict"),
        (lambda layer: {3: layer.experts}, "must be a MoE"),
        (lambda layer: {3: jax.eval_shape(lambda: layer)}, "holds no values"),
    ],
)
def test_a_layer_that_would_come_back_as_another_is_refused(
    base, layer, layers, complaint, tmp_path
):
    with pytest.raises((ValueError, TypeError), match=complaint):
        save_pretrained(layers(layer), tmp_path / "new", base=base)
    assert not list(tmp_path.iterdir())
