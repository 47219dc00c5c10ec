"""What an agent is, what it may need of a task, and agents by name."""
