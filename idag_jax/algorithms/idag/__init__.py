"""iDAG, with a graph that is learned by gradient or solved for, and `idag-drift`."""
