"""Many runs at once: sweeps, their reports, and the experiments of `idag reproduce`."""
