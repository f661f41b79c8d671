"""`idag bench`: speed beside peers."""
