"""Conclusions drawn from a report: hints and lints. Imports the schema only."""
