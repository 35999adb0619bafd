import numpy as np
import pandas as pd

import ns4ar_tf as ns
from ns4ar_tf.ranking import approximate


def get_indexed_items(recommender):
    model = recommender.serving_model
    query = np.ones((1, len(model.item_index.query_map)), np.float32)
    return sorted(model.item_index.search(query, len(model.items), cluster_share=1)[0])


def test_training_stores_an_index_and_an_update_adds_its_new_items(
    make_recommender, past, future, tmp_path, monkeypatch
):
    monkeypatch.setattr(approximate, "MIN_USERS", 10)
    monkeypatch.setattr(approximate, "MIN_ITEMS", 10)
    make_recommender(epochs=1, blend=False).fit(past, tmp_path)
    recommender, item_count = ns.Recommender.load(tmp_path), past["item"].nunique()
    assert get_indexed_items(recommender) == list(range(item_count))

    recommender.update(future, force=True)
    item_count = pd.concat([past, future])["item"].nunique()
    assert item_count > past["item"].nunique()
    assert get_indexed_items(recommender) == list(range(item_count))

    recommender.update(item_table=pd.DataFrame({"item": ["i1", "i2", "new"], "brand": "a"}))
    assert get_indexed_items(recommender) == list(range(item_count + 1))
