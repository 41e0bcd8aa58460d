"""`trace`: a real run, turned into a GraphModule that can run again."""
