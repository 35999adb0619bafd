"""The SavedModel and the embedding files of `Recommender.export`."""
