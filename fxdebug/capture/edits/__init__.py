"""Finding the text that running code was compiled from, though its file may have been edited since."""
