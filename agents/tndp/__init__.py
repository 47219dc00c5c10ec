"""The Transformer Neural Decision Process: its network, its training and its files."""
