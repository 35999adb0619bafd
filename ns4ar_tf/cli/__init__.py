"""The `ns4ar` command: absl flags in, library calls out."""
