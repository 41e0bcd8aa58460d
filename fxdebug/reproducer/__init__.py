"""What `save_tensors=True` writes: a failing op's inputs, and a script that repeats it."""
