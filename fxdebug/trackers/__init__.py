"""Sending reports to TensorBoard and to Weights & Biases, through the `fxdebug` logger."""
