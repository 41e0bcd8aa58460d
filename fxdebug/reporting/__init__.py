"""From a blame to a report that is printed, saved and perhaps raised."""
