"""Experts spread over devices: the dispatchers, their records, and expert placement."""

from moe_jax.parallel.all_gather import AllGather
from moe_jax.parallel.copies import move_experts, sum_copies
from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.parallel.layer import ParallelAux, expert_parallel
from moe_jax.parallel.layout import DispatchLayout, get_dispatch_layout, notify
from moe_jax.parallel.local import run_experts
from moe_jax.parallel.low_latency import LowLatency, LowLatencyOutput
from moe_jax.parallel.normal import Normal, NormalOutput
from moe_jax.parallel.prefill import Prefill, PrefillOutput
from moe_jax.parallel.records import CombineInput, DispatchOutput, Handle
from moe_jax.parallel.standard import Standard, StandardOutput
from moe_jax.parallel.weights import expert_shardings
from moe_jax.routing.placement import Placement, rebalance

__all__ = [
    "AllGather",
    "CombineInput",
    "DispatchLayout",
    "DispatchOutput",
    "Dispatcher",
    "Handle",
    "LowLatency",
    "LowLatencyOutput",
    "Normal",
    "NormalOutput",
    "ParallelAux",
    "Placement",
    "Prefill",
    "PrefillOutput",
    "Standard",
    "StandardOutput",
    "expert_parallel",
    "expert_shardings",
    "get_dispatch_layout",
    "move_experts",
    "notify",
    "rebalance",
    "run_experts",
    "sum_copies",
]
