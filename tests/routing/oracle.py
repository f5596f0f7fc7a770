"""The routing rules in float64 NumPy, one token at a time."""

import numpy as np

SCORES = {
    "softmax": lambda z: np.exp(z) / np.exp(z).sum(-1, keepdims=True),
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "sqrtsoftplus": lambda z: np.sqrt(np.log1p(np.exp(z))),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def sparsemixer_slowly(logits, top_k, eps):
    """The ids and weights for logits [T, E]."""
    ids, weights = np.zeros((len(logits), top_k), int), np.zeros((len(logits), top_k))
    for token, row in enumerate(np.asarray(logits, np.float64)):
        left = dict(enumerate(row))
        for slot in range(top_k):
            best = max(left, key=left.get)
            top = left[best]
            near = [z for z in left.values() if (top - z) / max(abs(z), top) <= 2 * eps]
            ids[token, slot], weights[token, slot] = best, np.exp(top) / np.exp(near).sum()
            del left[best]
    return ids, weights


def route_slowly(
    logits,
    top_k,
    *,
    score="softmax",
    renormalize=True,
    bias=None,
    num_groups=1,
    top_groups=1,
    group_score=None,
    scale=1.0,
):
    """The ids and weights for logits [T, E]."""
    summands = {"max": 1, "top2": 2, None: 1 if bias is None else 2}[group_score]
    all_ids, all_weights = [], []
    for scores in SCORES[score](np.asarray(logits, np.float64)):
        merit = scores if bias is None else scores + bias
        groups = np.split(np.arange(len(scores)), num_groups)
        ranks = np.argsort([-np.sort(merit[group])[-summands:].sum() for group in groups])
        eligible = np.concatenate([groups[rank] for rank in ranks[:top_groups]])
        ids = eligible[np.argsort(-merit[eligible])[:top_k]]
        all_ids.append(ids)
        all_weights.append(scale * scores[ids] / (scores[ids].sum() if renormalize else 1))
    return np.array(all_ids), np.array(all_weights)
