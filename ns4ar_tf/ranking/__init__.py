"""The ranking pipeline: retrieval, features, reranker, caps and top k. No TensorFlow."""
