"""Add hints, related nodes and lints to a run."""

from fxdebug.schema.data import Run


def diagnose(run: Run) -> Run:
    return run
