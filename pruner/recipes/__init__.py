"""What the user asks for, and the plan that follows from it. Nothing here needs TensorFlow."""
