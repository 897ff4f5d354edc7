"""Plans, tasks, completion records and clusters."""
