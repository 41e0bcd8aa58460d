"""Reading any tensor without disturbing the run. Nothing here knows of a tape."""
