"""`check_passes`: running fx passes on a copy of a graph, and finding the first that breaks it."""
