"""Where checking starts and ends, and what happens on a failure."""
