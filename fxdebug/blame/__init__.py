"""From a tape to the red node, and from there to a report's plain data."""
