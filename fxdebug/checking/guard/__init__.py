"""Guarded calls: run natively, screen the results, and replay a call that failed."""
