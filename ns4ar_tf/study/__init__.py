"""Comparing samplers, tuning settings, and reporting the results."""
