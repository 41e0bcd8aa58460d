"""What lies around the calls of a model: the steps of a block or a program, the loss and the update."""
