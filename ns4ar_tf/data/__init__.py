"""Reads interactions and attributes, and splits them for training. Needs no TensorFlow."""

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.loading import load
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.data.simulator import simulate
from ns4ar_tf.data.splitters.dispatch import split
from ns4ar_tf.data.splitters.settings import SplitSettings
from ns4ar_tf.data.splitters.split import Split

__all__ = [
    "Dataset",
    "Interactions",
    "ReadSettings",
    "Split",
    "SplitSettings",
    "load",
    "simulate",
    "split",
]
