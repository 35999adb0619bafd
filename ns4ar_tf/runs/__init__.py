"""A run from its settings to its directory: inputs, training stages and updates."""
