"""The fitted form of a signal, and the queries that it scores. No TensorFlow."""
