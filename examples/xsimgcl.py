"""An encoder with its own loss term: XSimGCL (Yu et al., 2023).

It is LightGCN with noise in each layer, and a contrastive term between the final embeddings and
one layer's.

ns4ar train --data=simulated --out=runs/mine --encoder=examples.xsimgcl.XSimGCL \
    --sampler=uniform --loss=bpr
"""

import keras
import tensorflow as tf

import ns4ar_tf as ns


class XSimGCL(ns.Encoder):
    class Settings(ns.Encoder.Settings):
        layers: int = ns.setting(2, "Rounds of propagation.", ge=1)
        noise: float = ns.setting(0.2, "The length of the noise that each layer gains.", ge=0)
        contrast_weight: float = ns.setting(0.2, "The weight of the contrastive term.", ge=0)
        contrast_temperature: float = ns.setting(0.15, "Divides that term's cosines.", gt=0)

    def __init__(self, data, settings=None, seed=0):
        super().__init__(data, settings, seed)
        self.seeds = keras.random.SeedGenerator(seed)  # checkpointed, so that a run can resume

    def propagate(self, graph, users, items, training=False, clicks=None):
        user_layers, item_layers = [], []
        for _ in range(self.settings.layers):
            users, items = graph.to_users(items), graph.to_items(users)
            if training:
                users, items = self.add_noise(users), self.add_noise(items)
            user_layers.append(users)
            item_layers.append(items)
        users, items = sum(user_layers) / len(user_layers), sum(item_layers) / len(item_layers)
        if training:
            user_rows, item_rows = clicks
            self.add_loss(self.compute_contrastive_loss(users, user_layers[0], user_rows))
            self.add_loss(self.compute_contrastive_loss(items, item_layers[0], item_rows))
        return ns.Embeddings(users, items)

    def add_noise(self, vectors):
        direction = keras.random.uniform(tf.shape(vectors), seed=self.seeds)
        unit_noise = tf.math.l2_normalize(direction, axis=1)
        return vectors + self.settings.noise * tf.stop_gradient(tf.sign(vectors)) * unit_noise

    def compute_contrastive_loss(self, final, layer, rows):
        """InfoNCE: among the batch's nodes, a final vector should match its row of `layer`."""
        rows = tf.unique(rows).y
        final = tf.math.l2_normalize(tf.gather(final, rows), axis=1)
        layer = tf.math.l2_normalize(tf.gather(layer, rows), axis=1)
        logits = tf.matmul(final, layer, transpose_b=True) / self.settings.contrast_temperature
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.size(rows)), logits)
        return self.settings.contrast_weight * tf.reduce_mean(losses)
