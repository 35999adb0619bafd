"""Related items: those of the same kind, and those that are bought together."""
