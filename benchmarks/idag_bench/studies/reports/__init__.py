"""`idag report`: a run or a sweep as a table, in several formats."""
