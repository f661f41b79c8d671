"""`idag discover`: a causal graph over the columns of a table."""
