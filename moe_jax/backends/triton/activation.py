"""`moe_jax.activation.activate` for Triton, which has no autodiff, with its derivatives.

The compiler drops the slopes from a kernel that does not use them.
"""

import math

import triton
import triton.language as tl

from moe_jax.backends.triton.formula import evaluate, tanh

_ROOT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
_TANH_GAIN = tl.constexpr(math.sqrt(8 / math.pi))
_TANH_CUBIC = tl.constexpr(0.044715)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, spec: tl.constexpr) -> tuple:
    """A gated activation, and its slopes along the gate and along up."""
    activation: tl.constexpr = spec.activation
    limit: tl.constexpr = activation.limit
    if activation.softcaps is not None:
        bounded, bounded_slope = _softcap(gate, activation.softcaps[0])
        share = tl.sigmoid(gate)
        value, slope = bounded * share, share * (bounded_slope + bounded * (1 - share))
        up, up_slope = _softcap(up, activation.softcaps[1])
        up_slope *= value
    elif limit is None:
        value, slope = curve(gate, spec)
        up_slope = value
    else:
        if activation.alpha is None and activation.clamp == "after":
            value, slope = curve(gate, spec)
            is_capped = value > limit
            value = tl.where(is_capped, limit, value)
        else:
            gain: tl.constexpr = 1.0 if activation.alpha is None else activation.alpha
            is_capped = gate > limit
            capped = tl.where(is_capped, limit, gate)
            value, slope = _times_sigmoid(capped, gain * capped, gain)
        slope = tl.where(is_capped, 0.0, slope)
        up_slope = tl.where(tl.abs(up) > limit, 0.0, value)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        if activation.alpha is not None:
            up += 1
    return value * up, slope * up, up_slope


@triton.jit
def curve(h: tl.tensor, spec: tl.constexpr) -> tuple:
    """The activation's nonlinearity and its slope."""
    name: tl.constexpr = spec.activation.name
    if spec.formula is not None:
        value, slope = evaluate(h, spec)
    elif name == "silu":
        value, slope = _times_sigmoid(h, h, 1.0)
    elif name == "gelu":
        share = 0.5 + 0.5 * tl.erf(h * _ROOT_HALF)
        value, slope = h * share, share + h * _NORMAL_PEAK * tl.exp(-0.5 * h * h)
    elif name == "gelu_tanh":
        bend = h * h * _TANH_CUBIC
        value, slope = _times_sigmoid(h, h * (1 + bend) * _TANH_GAIN, (1 + 3 * bend) * _TANH_GAIN)
    else:
        tl.static_assert(name == "relu2")
        positive = tl.where(h < 0, 0.0, h)
        value, slope = positive * positive, 2 * positive
    return value, slope


@triton.jit
def _softcap(h: tl.tensor, cap: tl.constexpr) -> tuple:
    """cap·tanh(h/cap) and its slope."""
    share = tanh(h * (1 / cap))
    return cap * share, 1 - share * share


@triton.jit
def _times_sigmoid(h: tl.tensor, z: tl.tensor, z_slope: tl.tensor) -> tuple:
    """h·σ(z) and its slope along h."""
    share = tl.sigmoid(z)
    return h * share, share + h * share * (1 - share) * z_slope
