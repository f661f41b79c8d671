"""The Algorithm contract, and all that works on any algorithm that keeps it."""
