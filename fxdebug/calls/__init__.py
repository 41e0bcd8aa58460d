"""One call of a model: its options, and recording it."""
