"""Statistics of the latest step's negatives, for TensorBoard and the comparison report."""

import numpy as np
from scipy import sparse

from ns4ar_tf.backend import tf
from ns4ar_tf.samplers.base import Sampler
from ns4ar_tf.samplers.step import Choice
from ns4ar_tf.sparse_rows import contains_pairs

_SAMPLE_SIZE = 2**16
_MAX_BANDS = 10  # regions are grouped: 100 curves would be unreadable
type Sample = dict[str, tf.Tensor]


def sample_negatives(users: tf.Tensor, choice: Choice, positive: tf.Tensor) -> Sample:
    """Samples in the train step, at even intervals, since a user's clicks may be adjacent."""
    size = tf.size(users)
    clicks = tf.range(0, size, 1 + size * tf.shape(choice.scores)[1] // _SAMPLE_SIZE)
    rows = clicks if choice.rows is None else tf.gather(choice.rows, clicks)
    item_rows = tf.minimum(rows, tf.shape(choice.items)[0] - 1)  # one row may serve all
    return {
        "users": tf.gather(users, clicks),
        "items": tf.gather(choice.items, item_rows),
        "margins": tf.gather(choice.scores, rows) - tf.gather(positive, clicks),
        "weights": tf.constant(1.0) if choice.weights is None else tf.gather(choice.weights, rows),
    }


def describe_negatives(
    sample: Sample, sampler: Sampler, valid_clicks: sparse.csr_array | None
) -> dict[str, float]:
    """Metrics by name. Hardness is the fraction of negatives that outscore their positive."""
    users, is_hard = sample["users"].numpy(), sample["margins"].numpy() > 0
    items = sample["items"].numpy()
    weights = np.broadcast_to(sample["weights"].numpy(), is_hard.shape)
    weights = weights / max(weights.sum(), 1e-30)
    metrics = {"negatives/hardness": float(weights[is_hard].sum())}
    if valid_clicks is not None:
        metrics["negatives/valid_clicks"] = float(
            weights[contains_pairs(valid_clicks, users, items)].sum()
        )
    if (regions := getattr(sampler, "regions", None)) is None:
        return metrics

    region_count, band_count = regions.n_regions, min(_MAX_BANDS, regions.n_regions)
    band_by_region = np.append(np.arange(region_count) * band_count // region_count, band_count)
    negative_bands = band_by_region[regions.locate(users, items)[0]]
    negative_bands[contains_pairs(sampler.data.shown, users, items)] = band_count + 1
    spans = [np.flatnonzero(band_by_region == band) + 1 for band in range(band_count)]
    digits = len(str(region_count))
    names = [f"{span[0]:0{digits}}-{span[-1]:0{digits}}" for span in spans] + ["distant", "shown"]
    shares = np.bincount(negative_bands.ravel(), weights.ravel(), len(names))
    hard_shares = np.bincount(negative_bands.ravel(), (weights * is_hard).ravel(), len(names))
    for name, share, hard_share in zip(names, shares, hard_shares, strict=True):
        metrics[f"region_share/{name}"] = float(share)
        if share:
            metrics[f"region_hardness/{name}"] = float(hard_share / share)
    return metrics
