"""What the results say about every design."""
