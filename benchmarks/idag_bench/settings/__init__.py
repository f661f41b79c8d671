"""From what a user typed to a `RunConfig`: parsing, plug-ins and defaults."""
