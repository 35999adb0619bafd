"""Recommending, explaining and exporting from a trained model. Only export needs TensorFlow."""
