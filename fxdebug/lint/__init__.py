"""Finding the mistakes that raise nothing and spoil a training."""
