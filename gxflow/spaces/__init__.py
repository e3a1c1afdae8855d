"""What a sample or a condition is: its units and its geometry."""
