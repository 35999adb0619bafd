"""Readers for each kind of source. They import pandas, which is slow to load."""
