"""How channels pass through a Keras model, and how they are cut out of it."""
