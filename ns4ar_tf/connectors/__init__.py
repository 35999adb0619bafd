"""Databases and object stores. Their drivers are imported on first use."""
