"""The data of a report and its JSON form. Standard library only."""
