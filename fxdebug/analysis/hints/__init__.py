"""The rules that say why a node failed. Each file covers one subject and ends in a table of its rules."""
