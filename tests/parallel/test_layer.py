"""`expert_parallel` gives the one-device answers, on any mesh and for any routing."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from moe_jax import Activation, Routing, fused_moe
from moe_jax.parallel import AllGather, LowLatency, Normal, Prefill, Standard, expert_parallel
from tests.layers import assert_close, random_layer
from tests.parallel.meshes import (
    DISPATCHERS,
    EXACT,
    assert_matches_one_device,
    awkward_layer,
    hard_routings,
    lay_out,
    make_mesh,
    needs_mosaic,
    on_mesh,
    on_one_device,
)

MESHES = {
    "1": lambda: make_mesh(expert=1),
    "2": lambda: make_mesh(AxisType.Auto, expert=2),
    "4": lambda: make_mesh(AxisType.Auto, expert=4),
    "8": lambda: make_mesh(expert=8),
    "2x2x2": lambda: make_mesh(data=2, expert=2, tensor=2),
}


@pytest.mark.parametrize(
    ("dispatch", "mesh"),
    [
        *itertools.product(DISPATCHERS, ["8", "2x2x2"]),
        ("standard", "4"),
        ("normal", "1"),
        ("prefill", "2"),
    ],
)
def test_output_and_gradients_are_those_of_one_device(dispatch, mesh):
    mesh, layer = MESHES[mesh](), awkward_layer()
    backend = "xla" if mesh.shape["expert"] == 8 else "reference"  # The latter compiles faster.
    compiled = (
        on_mesh(mesh, dispatch=dispatch, backend=backend).lower(lay_out(layer, mesh)).compile()
    )

    for name, case in hard_routings(layer).items():
        actual = compiled(lay_out(case, mesh))
        assert_close(actual, on_one_device()(case), EXACT)
        unused = np.setdiff1d(np.arange(8), case.routing.ids)
        assert not np.asarray(actual["w13"])[unused].any(), name
    jax.tree.map(np.testing.assert_array_equal, *(compiled(lay_out(layer, mesh)) for _ in "ab"))

    gathered = re.findall(r"= (.*) all-gather(?:-start)?\(", compiled.as_text())
    if dispatch in ("standard", "all_gather"):
        assert gathered  # They need every token, [t, H] and [t, k], but no weights.
        gathered = [shape for shape in gathered if not re.match(r"\w+\[\d+,(24|3)\]", shape)]
    assert not gathered


@pytest.mark.parametrize("kind", [Prefill, LowLatency])  # Normal's is in test_rounds.py.
def test_the_ragged_transport_gives_the_same(kind):
    assert_matches_one_device(
        awkward_layer(), make_mesh(expert=4), dispatch=kind(transport="ragged"), backend="reference"
    )


@pytest.mark.parametrize(
    ("dispatch", "options"),
    [
        ("standard", {"combine": False, "weight_on_input": True}),
        ("normal", {"weight_on_input": True, "fuse": False}),
        ("prefill", {"combine": False, "weight_on_input": True}),
        ("all_gather", {"combine": False}),
        ("low_latency", {"weight_on_input": True}),
        ("low_latency", {"combine": False, "activation": Activation(alpha=1.702, limit=1.5)}),
    ],
)
def test_the_options_of_fused_moe_apply(dispatch, options):
    backend = "reference" if options.get("fuse", True) else "xla"
    assert_matches_one_device(
        awkward_layer(), make_mesh(expert=2), dispatch=dispatch, backend=backend, **options
    )


@pytest.mark.parametrize(
    ("tokens", "token_spec", "kind", "dispatch"),
    [
        (10, P(), AxisType.Explicit, "normal"),
        (1, P(), AxisType.Auto, "low_latency"),
        ((2, 5), P("data"), AxisType.Auto, "prefill"),
        ((3, 5), P(), AxisType.Explicit, "standard"),
    ],
)
def test_token_counts_that_the_mesh_does_not_divide(tokens, token_spec, kind, dispatch):
    layer, mesh = random_layer(tokens, experts=8, bias=True), make_mesh(kind, data=2, expert=4)
    assert_matches_one_device(
        layer, mesh, token_spec=token_spec, dispatch=dispatch, backend="reference"
    )


@pytest.mark.parametrize("dispatch", [Normal(), LowLatency(transport="ragged")], ids=str)
def test_a_batch_too_large_to_lay_out_by_comparing_pairs(dispatch):
    layer, mesh = awkward_layer(1500), make_mesh(expert=4)
    y = expert_parallel(*layer, mesh=mesh, dispatch=dispatch, backend="reference")
    assert_close(y, fused_moe(*layer, backend="reference"), EXACT)


def test_vmap_over_batches_equals_one_large_batch():
    x, routing, experts = layer = awkward_layer((2, 64))
    run = functools.partial(
        expert_parallel, mesh=make_mesh(AxisType.Auto, expert=4), backend="reference"
    )
    y = jax.vmap(run, (0, 0, None))(x, routing, experts)
    assert_close(y, fused_moe(*layer, backend="reference"), EXACT)


def test_no_tokens():
    layer = random_layer(0, experts=8)
    y, aux = expert_parallel(*layer, mesh=make_mesh(expert=4), return_aux=True)
    assert y.shape == (0, 24) and aux.counts.tolist() == [0] * 8 and aux.dropped == 0


def test_the_output_lies_as_x_does_and_sequences_stay_where_they_are():
    mesh, layer = make_mesh(data=2, expert=2), random_layer((4, 6), experts=8)
    placed = lay_out(layer, mesh, P("data", "expert"))
    compiled = jax.jit(functools.partial(expert_parallel, mesh=mesh)).lower(*placed).compile()

    assert compiled(*placed).sharding.is_equivalent_to(placed.x.sharding, 3)
    assert_close(compiled(*placed), fused_moe(*layer, backend="reference"), EXACT)
    assert "all-gather" not in compiled.as_text()


def test_host_arrays_other_axis_names_and_joined_gate_and_up():
    layer = random_layer(16, experts=8)
    joined = type(layer.experts)(layer.experts.w13.reshape(8, -1, 24), layer.experts.w2)
    mesh = make_mesh(ep=2, tp=2)
    y = expert_parallel(layer.x, layer.routing, joined, mesh=mesh, axis="ep", tensor_axis="tp")
    assert_close(y, fused_moe(*layer, backend="reference"), EXACT)


def test_chunks_give_the_same_and_have_exchanges_of_their_own():
    mesh, layer = make_mesh(expert=4), awkward_layer(100)
    assert_matches_one_device(layer, mesh, dispatch="prefill", chunks=2, backend="reference")

    def exchanges(chunks):
        run = functools.partial(expert_parallel, mesh=mesh, dispatch="low_latency", chunks=chunks)
        return jax.jit(run).lower(*layer).as_text().count("all_to_all")

    assert exchanges(3) == 3 * exchanges(1) > 0


def test_scanned_and_checkpointed_layers_have_the_right_gradient():
    mesh, layer = make_mesh(expert=4), awkward_layer(bias=False)

    def gradient(run, x, routing, experts):
        block = jax.checkpoint(lambda x, _: (x + 0.3 * run(x, routing, experts), None))
        return jax.grad(lambda x: (jax.lax.scan(block, x, length=2)[0] ** 2).sum())(x)

    run = functools.partial(expert_parallel, mesh=mesh, backend="reference")
    actual = jax.jit(functools.partial(gradient, run))(*lay_out(layer, mesh))
    assert_close(actual, jax.jit(functools.partial(gradient, fused_moe))(*layer), EXACT)


@needs_mosaic
def test_the_mosaic_kernels_and_the_ragged_transport_lower_together_for_cuda():
    layer, mesh = random_layer(256, 128, 128, 8, dtype="bfloat16"), make_mesh(data=2, expert=4)
    run = functools.partial(
        expert_parallel, mesh=mesh, dispatch=Normal(transport="ragged", fp8=True), backend="mosaic"
    )
    text = jax.jit(run).trace(*layer).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "ragged_all_to_all" in text


@pytest.mark.parametrize("kind", [Standard, Normal, Prefill, LowLatency, AllGather])
def test_a_capacity_drops_the_later_slots_and_counts_them(kind):
    layer, mesh, capacity = awkward_layer(64), make_mesh(data=2, expert=4), 7
    ids, senders = layer.routing.ids.copy(), 2 if kind is Standard else 8
    for sent in ids.reshape(senders, -1):
        for rank in range(4):
            sent[np.flatnonzero(sent // 2 == rank)[capacity:]] = -1

    y, aux = expert_parallel(
        *lay_out(layer, mesh),
        mesh=mesh,
        dispatch=kind(capacity=capacity),
        return_aux=True,
        backend="reference",
    )

    assert aux.dropped == (ids != layer.routing.ids).sum() > 0
    assert aux.counts.tolist() == [(layer.routing.ids == e).sum() for e in range(8)]
    assert_close(y, on_one_device()(layer.with_ids(ids))["y"], EXACT)


@pytest.mark.parametrize("dispatch", ["standard", "normal", "prefill"])
def test_scratch_follows_a_ranks_balanced_load_and_not_the_worst_case(dispatch):
    def scratch(ranks):  # Each rank's balanced load is 256 · 2 slots, and its worst R times that.
        mesh, layer = make_mesh(expert=ranks), random_layer(256 * ranks, 256, 8, 2 * ranks, 2)
        placed = lay_out(layer, mesh, P() if dispatch == "standard" else None)
        run = jax.jit(functools.partial(expert_parallel, mesh=mesh, dispatch=dispatch))
        memory = run.lower(*placed).compile().memory_analysis()
        # The standard format's sum over ranks is as large as all tokens, whatever the routing.
        return memory.temp_size_in_bytes - (dispatch == "standard") * 2 * layer.x.nbytes

    assert scratch(8) < 1.2 * scratch(4)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        ({"experts": 6}, {}, "6 experts do not divide among 4 ranks"),
        ({"inner": 5}, {}, "intermediate size 5 does not divide"),
        ({}, {"dispatch": LowLatency(max_tokens=3)}, "holds 4 tokens.*max_tokens=3"),
        ({}, {"combine": False}, "sums them before sending"),
        ({}, {"dispatch": "deepep"}, "standard, normal, prefill, low_latency"),
        ({}, {"axis": "model"}, "no axis 'model'"),
        ({}, {"tensor_axis": "model"}, "no axis 'model'"),
        ({}, {"tensor_axis": "expert"}, "must differ"),
        ({}, {"fsdp_axis": "expert"}, "axis and fsdp_axis both name 'expert'"),
        ({}, {"axis": ("expert", "model")}, "no axis 'model'"),
        ({"hidden": 5, "inner": 3}, {"fsdp_axis": "tensor"}, "divide neither the hidden size 5"),
        ({}, {"chunks": 0}, "chunks=0"),
        ({}, {"token_spec": P(None, "expert")}, "only the leading axes"),
        ({}, {"backend": "mosaic"}, "mosaic backend cannot"),
    ],
)
def test_bad_calls_fail_while_tracing(layer, options, message):
    run = functools.partial(expert_parallel, mesh=make_mesh(expert=4, tensor=2), **options)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(run, *random_layer(16, **{"experts": 8} | layer))


def test_a_routing_for_other_tokens_is_refused():
    x, routing, experts = random_layer(16, experts=8)
    short = Routing(routing.ids[:10], routing.weights[:10])
    with pytest.raises(ValueError, match=r"ids have shape \(10, 3\)"):
        expert_parallel(x, short, experts, mesh=make_mesh(expert=4))
