"""Calls that run natively, and their replay after a failure."""
