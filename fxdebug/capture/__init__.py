"""What runs while the model does: the recorder, its tape, and the following of NaN."""
