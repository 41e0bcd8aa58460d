"""What is known of the whole job: its models, optimisers, steps and incidents."""
