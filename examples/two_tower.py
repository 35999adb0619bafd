"""A TensorFlow Recommenders two-tower model, trained on NS4AR's negatives. The data is simulated.

python examples/two_tower.py
"""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # TensorFlow Recommenders needs Keras 2

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs

import ns4ar_tf as ns
from ns4ar_tf.serving.tfrs import RegionRetrieval


def make_tower(ids):
    lookup = tf.keras.layers.StringLookup(vocabulary=ids)
    return tf.keras.Sequential([lookup, tf.keras.layers.Embedding(len(ids) + 1, 32)])


class TwoTower(tfrs.Model):
    def __init__(self, clicks):
        super().__init__()
        self.users = make_tower(sorted(set(clicks["user"])))
        self.items = make_tower(sorted(set(clicks["item"])))
        self.task = RegionRetrieval(clicks, candidates=4)

    def compute_loss(self, batch, training=False):
        users = batch["user"]
        return self.task(users, self.users(users), self.items(batch["item"]), self.items)


interactions = ns.simulate(users=500, items=300).to_frame()
clicks = (
    interactions.loc[interactions["click"] == 1, ["user", "item"]].astype(str).drop_duplicates()
)
held_out = clicks.groupby("user").tail(1)
training = clicks.drop(held_out.index)

tf.keras.utils.set_random_seed(0)
model = TwoTower(training)
model.compile(optimizer=tf.keras.optimizers.Adam(0.01))
batches = tf.data.Dataset.from_tensor_slices({name: list(training[name]) for name in training})
model.fit(batches.shuffle(len(training)).batch(512), epochs=10, verbose=0)

items = np.array(sorted(set(training["item"])))
index = tfrs.layers.factorized_top_k.BruteForce(model.users)
index.index(model.items(items), tf.constant(items))
_, top_items = index(tf.constant(list(held_out["user"])), k=50)
hit_rate = (top_items.numpy().astype(str) == held_out[["item"]].to_numpy()).any(axis=1).mean()
print(f"held-out clicks in the top 50: {hit_rate:.3f}; by chance: {50 / len(items):.3f}")
