"""The benchmarks of `idag bench`, and the checks of `idag doctor`."""
