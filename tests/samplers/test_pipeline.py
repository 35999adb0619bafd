import numpy as np
import pytest

from ns4ar_tf.errors import InputError
from ns4ar_tf.testing import make_interactions
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.pipeline import Pipeline
from ns4ar_tf.training.trainer import build


def test_pipeline_batches_held_out_clicks():
    model, _ = build(make_interactions(np.eye(3)), Config.of({"sampler": "uniform"}))
    held_out = make_interactions([[0, 0, 1], [0, 0, 0], [0, 1, 0]]).clicks
    (batch,) = Pipeline(model, clicks=held_out).dataset()
    assert set(zip(batch["users"].numpy(), batch["items"].numpy(), strict=True)) == {(0, 2), (2, 1)}
    with pytest.raises(InputError, match="no clicks"):
        Pipeline(model, clicks=make_interactions(np.zeros((3, 3))).clicks)
