"""What the methods that use samples share: layer statistics, the solvers, and the layer loop."""
