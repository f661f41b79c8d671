"""The field's other baselines. Each file has a `SPEC`, which `idag_jax` exports by name."""
