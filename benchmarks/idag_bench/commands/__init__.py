"""The commands' options. Each imports what it needs when run, so that `--help` is instant."""
