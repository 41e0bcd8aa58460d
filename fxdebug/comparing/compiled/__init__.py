"""Whether one side's compiled code gives what its eager code does, and if not, at which stage and op that begins."""
