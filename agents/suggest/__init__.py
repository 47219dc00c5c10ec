"""The `bed-suggest` command."""
