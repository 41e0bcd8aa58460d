"""Tools that look at values inside a running model."""
