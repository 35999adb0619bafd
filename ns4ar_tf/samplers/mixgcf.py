"""MixGCF (Huang et al., 2021): one synthetic negative, mixed and chosen layer by layer."""

from ns4ar_tf.backend import tf
from ns4ar_tf.samplers.base import Sampler
from ns4ar_tf.samplers.settings import MixGCFSettings
from ns4ar_tf.samplers.step import Choice, Step, select_hardest


class MixGCF(Sampler):
    Settings = MixGCFSettings

    def select(self, step: Step) -> Choice:
        candidates = step.batch["candidates"]
        layer_items, layer_vectors = [], []
        for layer in step.embeddings.layers():
            # A layer has one mixing weight, so the hardest candidate gives the hardest mixture.
            hardest = select_hardest(candidates, step.peek(candidates, table=layer))
            pair = step.item_vectors(tf.concat([step.items[:, None], hardest], axis=1), layer)
            mixing_weight = step.uniform([tf.shape(hardest)[0], 1, 1])
            layer_vectors.append(
                tf.reduce_sum(pair * tf.concat([mixing_weight, 1 - mixing_weight], axis=1), axis=1)
            )
            layer_items.append(hardest)
        return Choice(layer_items[0], step.score_vectors(tf.add_n(layer_vectors)))
