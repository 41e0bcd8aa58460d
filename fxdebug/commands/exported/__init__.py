"""Opening a `.pt2` without running anything in it as code."""
