"""The picture: a view as DOT, laid out by Graphviz."""
