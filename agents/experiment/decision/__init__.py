"""The decision as it stands, and whether to go on."""
