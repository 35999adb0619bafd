"""Utilities that are independent of the recommendation domain."""
