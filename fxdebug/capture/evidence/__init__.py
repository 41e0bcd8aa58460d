"""Reading off real tensors the facts that the hints need, while those tensors are still alive.

Callers hide this work from torch's modes and contain its faults. Nothing here writes a tensor, draws a
random number or runs the user's code.
"""
