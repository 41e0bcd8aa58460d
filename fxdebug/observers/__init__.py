"""What watches the whole job: its history, its updates and its end."""
