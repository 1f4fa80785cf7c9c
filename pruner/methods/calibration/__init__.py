"""What the methods that use samples share: statistics, the solver, and the walk through layers."""
