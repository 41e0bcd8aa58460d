"""What is shown of a run, what is folded and what is emphasised, for every output."""
