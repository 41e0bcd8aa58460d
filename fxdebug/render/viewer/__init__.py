"""The interactive viewer: a view as one HTML file."""
