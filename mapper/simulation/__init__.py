"""A simulated forest and its scan, with known truth."""
