"""Assigns each row of a data set to training, validation or test."""
