"""What is known of a training job over its steps: their count, the history, the update, the data, incidents."""
