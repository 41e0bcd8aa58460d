"""From a blame to what the user is told: the report, its files, and the lines at exit."""
