"""Linear heads on fixed features, solved to the optimum: `linear-probe`, `zero-shot` and `auto`."""
