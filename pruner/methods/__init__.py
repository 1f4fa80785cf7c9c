"""The ways to prune. Each turns a plan into an outcome, and changes nothing itself."""
