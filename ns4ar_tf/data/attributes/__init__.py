"""Attributes of items or users: titles, categories, tags, numbers and dates."""

from ns4ar_tf.data.attributes.table import AttributeTable

__all__ = ["AttributeTable"]
