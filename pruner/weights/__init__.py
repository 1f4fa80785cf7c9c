"""What is known of a tensor without a model: its shape, role and layout."""
