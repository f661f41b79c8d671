"""`idag reproduce`: the papers' experiments, each described by a file in `presets`."""
