"""Both sides in float64, which tells a difference that drowns in rounding from one that is made up for."""
