"""The default mode: trace a model's first calls, learn whether it can be replayed, and if so guard the rest."""
