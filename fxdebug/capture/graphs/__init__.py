"""Giving the names of a graph's nodes to the ops that they run."""
