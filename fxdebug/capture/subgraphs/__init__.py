"""Looking inside the higher-order ops, such as `cond` and `while_loop`, which run the subgraphs that they are given."""
