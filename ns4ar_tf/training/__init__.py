"""The settings, the input pipelines, the Keras model, and the loop around its `fit`."""
