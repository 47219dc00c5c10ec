"""What to run next, the decision as it stands, and whether to go on."""
