"""The scripts behind every published table and figure: `python -m results`."""
