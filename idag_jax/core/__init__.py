"""What every algorithm is made of: the contract, the shared step and the optimiser."""
