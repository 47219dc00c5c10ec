"""A campaign's factors, from which runs are drawn and never listed."""
