"""A smooth prior that is learned from a table of draws: exact relations, each column's margin, and a copula."""
