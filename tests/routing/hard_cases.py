"""Logits and rules on which a router's kernel must agree with XLA's routing."""

import numpy as np

from tests.routing.oracle import normal

_LIMIT = np.finfo(np.float32).max
_SPECIAL = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, _LIMIT, -_LIMIT], np.float32)


def _rule(experts, top_k, score, *, groups=(1, 1), biased=False, **options):
    bias = 0.2 * normal(experts, seed=1) if biased else None
    options |= {"num_groups": groups[0], "top_groups": groups[1], "score": score, "bias": bias}
    return experts, {"top_k": top_k, **options}


# Between them: every width of load, padded lanes and groups, and teams of 1 to 32 lanes.
RULES = {
    "qwen3": _rule(128, 8, "softmax"),
    "deepseek-v3": _rule(256, 8, "sigmoid", groups=(8, 4), biased=True, scale=2.5),
    "deepseek-v2": _rule(160, 6, "softmax", groups=(8, 3), renormalize=False),
    "deepseek-v4": _rule(384, 6, "sqrtsoftplus", biased=True, scale=1.5),
    "qwen2": _rule(60, 4, "softmax", renormalize=False),
    "one expert": _rule(1, 1, "sigmoid", renormalize=False),
    "every lane a slot": _rule(33, 32, "sigmoid"),
    "biased softmax": _rule(21, 5, "softmax", groups=(3, 2), biased=True, group_score="max"),
    "top two unbiased": _rule(
        35, 7, "sqrtsoftplus", groups=(5, 1), group_score="top2", renormalize=False
    ),
    "groups of one": _rule(12, 3, "sigmoid", groups=(12, 5), biased=True),
    "a lane a group": _rule(68, 9, "softmax", groups=(17, 3), group_score="top2"),
    "all groups kept": _rule(128, 2, "sigmoid", groups=(64, 64), biased=True),
    "most experts": _rule(1024, 3, "softmax"),
}


def hard_logits(experts):
    """[61, E]: ties, saturated and vanishing scores, and values that are not finite."""
    rng = np.random.default_rng(experts)
    logits = normal(61, experts)
    logits[:8] = _SPECIAL[:, None]
    logits[8:16][np.arange(8), rng.integers(experts, size=8)] = _SPECIAL
    logits[16:20] = rng.choice(_SPECIAL, (4, experts))
    logits[20:24] = rng.choice(_SPECIAL[3:6], (4, experts))
    logits[24:32] = np.where(rng.random((8, experts)) < 0.9, -np.inf, logits[24:32])
    logits[32:48] = np.round(logits[32:48] * np.linspace(0.2, 3, 16)[:, None])
    logits[48:53] = 4 * logits[48:53] + np.array([[60], [-20], [-50], [-1000], [1000]])
    logits[53:55] = np.sort(logits[53:55]) * np.array([[1], [-1]])
    return logits


def assert_same_routing(actual, expected):
    np.testing.assert_array_equal(actual.ids, expected.ids)
    np.testing.assert_allclose(actual.weights, expected.weights, rtol=3e-6, atol=1e-30)
