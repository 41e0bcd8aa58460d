"""A whole program under `fxdebug run` or pytest, with all that lies between its calls."""
