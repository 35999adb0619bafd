"""A custom loss: the squared hinge, with the margin `gap`.

ns4ar train --data=simulated --out=runs/mine --loss=examples.squared_hinge.SquaredHinge --gap=2
"""

import tensorflow as tf

import ns4ar_tf as ns


class SquaredHinge(ns.Loss):
    class Settings(ns.Loss.Settings):
        gap: float = ns.setting(1.0, "How far a click should score above a negative.", gt=0)

    def call(self, positive, choice):
        differences = positive[:, :, None] - self.negative_scores(choice)
        violations = tf.nn.relu(self.settings.gap - differences)
        return self.mean_over_negatives(violations**2, choice)
