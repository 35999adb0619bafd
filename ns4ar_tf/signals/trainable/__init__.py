"""Signals that are trained by gradient descent. Only `sequence_model` imports TensorFlow."""
