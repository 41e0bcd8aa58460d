"""The journal on disk: writing one, and reading a folder of them. Nothing here needs torch."""
