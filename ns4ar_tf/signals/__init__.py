"""The registries of the signals and of the baselines. They need no TensorFlow."""

from typing import Any

from ns4ar_tf.plugins import Registry
from ns4ar_tf.settings import Settings

EMBEDDINGS, POPULARITY = "embeddings", "popularity"  # every model has the second
ALL = "all"  # in the setting `signals`: every built-in one


def _make_registry(kind: str, paths: dict[str, str]) -> Registry:
    built_in: dict[str, Any] = {
        name: (f"{__name__}.{path}", Settings) for name, path in paths.items()
    }
    bases = (f"{__name__}.base.Signal", f"{__name__}.trainable.base.TrainableSignal")
    return Registry(kind, base=bases, built_in=built_in)


# Under a time limit they are fitted in this order, so the cheapest come first.
SIGNALS = _make_registry(
    "signal",
    {
        "embeddings": "trainable.graph.GraphSignal",
        "popularity": "popularity.Popularity",
        "trend": "trend.Trend",
        "slow_trend": "trend.SlowTrend",
        "fitted_trend": "trend.FittedTrend",
        "skipped": "skipped.Skipped",
        "bought_before": "repurchase.BoughtBefore",
        "bought_lately": "repurchase.BoughtLately",
        "affinity": "affinity.Affinity",
        "recent_affinity": "affinity.RecentAffinity",
        "follows": "follows.Follows",
        "comes_next": "follows.ComesNext",
        "weighted_affinity": "strength.WeightedAffinity",
        "weighted_history": "strength.WeightedHistory",
        "mean_weight": "strength.MeanWeight",
        "event_history": "event_types.EventHistory",
        "event_recency": "event_types.EventRecency",
        "event_popularity": "event_types.EventPopularity",
        "event_trend": "event_types.EventTrend",
        "event_affinity": "event_types.EventAffinity",
        "click_affinity": "event_types.ClickAffinity",
        "content": "content.Content",
        "user_attributes": "user_attributes.UserAttributes",
        "next_click": "trainable.next_click.NextClickSignal",
    },
)
BASELINES = _make_registry(
    "baseline",
    {
        "most-popular": "popularity.Popularity",
        "recent-popular": "trend.FittedTrend",
        "item-affinity": "affinity.TunedAffinity",
        "item-knn": "item_knn.ItemKNN",
        "ease": "ease.EASE",
        "buy-again": "repurchase.BoughtLately",
    },
)
