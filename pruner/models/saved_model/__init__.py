"""SavedModels, which run through their serving signature."""
