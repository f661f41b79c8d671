"""`idag fit`: one model for the next site, with what to expect of it and why."""
