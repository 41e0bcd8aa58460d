"""Watching a process under `fxdebug run` from beside it: its journal, its hangs, and its DataLoaders' failures."""
