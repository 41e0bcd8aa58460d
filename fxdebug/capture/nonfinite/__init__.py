"""Following NaN and inf through the forward pass, and telling a mask from a fault."""
