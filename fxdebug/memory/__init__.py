"""Finding what holds a job's memory: a variable in which tensors pile up, or else the parts of its models."""
