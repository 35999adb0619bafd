"""Each user's queue of nearby items, its regions, their weights and the core negative set."""
