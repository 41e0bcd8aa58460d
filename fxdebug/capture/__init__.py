"""Recording a run: the tracer, the tape, NaN tracking and the backward pass."""
