"""Metrics against held-out clicks, diagnostics and paired statistics."""
