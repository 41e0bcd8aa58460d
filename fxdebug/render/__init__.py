"""Pictures and text made from a report. Imports no torch."""
