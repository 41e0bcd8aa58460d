"""Kernels that need more than a screen: those that can assert, and those that torch knows nothing of."""
