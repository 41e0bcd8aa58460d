"""Watching a backward pass, and tying its autograd nodes to the tape's ops."""
