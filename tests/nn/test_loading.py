"""`from_pretrained(adapter=)` with a list, and on a mesh."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from moe_jax import MoE
from tests.checkpoints.folders import FIXTURES, Checkpoint
from tests.layers import assert_close
from tests.parallel.meshes import make_mesh

ADAPTERS = FIXTURES.with_name("adapters")
BASE = FIXTURES / "qwen2_moe"


def load(adapter, **options):
    layer = Checkpoint.named(BASE.name).layer
    return MoE.from_pretrained(BASE, layer=layer, adapter=adapter, backend="reference", **options)


def test_adapters_of_other_ranks_scales_and_forms_each_give_pefts_output_on_a_mesh():
    folders = [ADAPTERS / "patterns", ADAPTERS / "matrices"]
    cases = [load_file(folder / "expected.safetensors") for folder in (*folders, BASE)]
    x, y = (np.stack([case[name] for case in cases]) for name in "xy")
    adapter_ids = np.zeros(x.shape[:-1], np.int32)
    adapter_ids[1], adapter_ids[2] = 1, -1

    layer = load(folders, mesh=make_mesh(expert=2))

    assert_close(list(jax.jit(lambda it: it(x, adapter_ids=adapter_ids))(layer)), list(y), 1e-5)
    assert layer.lora_up_a[...].sharding.spec[1] == "expert"


def test_the_factors_keep_their_dtype_unless_one_is_asked_for():
    assert load(ADAPTERS / "patterns", dtype=jnp.bfloat16).lora_up_a.dtype == jnp.float32
    assert load(ADAPTERS / "patterns", param_dtype=jnp.bfloat16).lora_up_a.dtype == jnp.bfloat16


def test_a_layer_that_no_adapter_changes_takes_adapter_ids_all_the_same(tmp_path):
    tensors = load_file(ADAPTERS / "patterns/adapter_model.safetensors")
    elsewhere = {name.replace(".mlp.", ".self_attn."): it for name, it in tensors.items()}
    save_file(elsewhere, tmp_path / "adapter_model.safetensors")
    shutil.copy(ADAPTERS / "patterns/adapter_config.json", tmp_path)

    with pytest.warns(UserWarning, match="adapts nothing"):
        layer = load([tmp_path] * 2)

    assert len(layer.lora_up_b[...]) == 2 and not layer.lora_up_b[...].any()
    x = np.zeros((3, layer.hidden_size), np.float32)
    assert jax.eval_shape(lambda: layer(x, adapter_ids=[0, 1, -1])).shape == x.shape


@pytest.mark.parametrize("adapter", [[], 3, [None], {"name": "folder"}], ids=str)
def test_what_is_no_adapter_is_refused(adapter):
    with pytest.raises(TypeError, match="must be a folder or a Hub id, or a list"):
        load(adapter)
