"""Train: choose what to teach to which model, and start."""
