"""The trained methods: iDAG with its variants, the baselines, and `penalized` for your own."""
