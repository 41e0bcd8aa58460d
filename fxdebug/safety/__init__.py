"""What keeps fxdebug from harming the user's run. It imports only the standard library."""
