"""One file for each family of mistakes. The tables that list the rules are in lint/inspection.py."""
