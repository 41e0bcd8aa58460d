"""Comparing two models on the same inputs, and finding the first op at which they differ."""
