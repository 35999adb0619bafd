import os
from pathlib import Path

import pytest

import ns4ar_tf as ns

DATASET_DIRECTORY = Path(os.environ.get("NS4AR_DATA_DIR", "data")) / "zhihurec-split"
pytestmark = pytest.mark.skipif(
    not DATASET_DIRECTORY.exists(), reason=f"{DATASET_DIRECTORY} is absent"
)


def test_default_settings_reach_minimum_recall():
    assert (
        ns.Recommender(search=False, serve=False)
        .fit(DATASET_DIRECTORY)
        .metrics["test"]["recall@20"]
        >= 0.068
    )


@pytest.mark.parametrize(("encoder", "epochs"), [("pinsage", 3), ("ngcf", 6)])
def test_deep_encoder_with_hard_negatives_exceeds_most_popular(encoder, epochs):
    settings = {"sampler": "dns", "epochs": epochs, "batch_size": 9700, "blend": False}
    metrics = (
        ns.Recommender(encoder=encoder, serve=False, **settings).fit(DATASET_DIRECTORY).metrics
    )
    assert metrics["valid"]["recall@20"] > 1.2 * metrics["most_popular"]["valid"]["recall@20"]
