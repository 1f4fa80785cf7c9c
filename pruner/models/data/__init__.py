"""Sample data, from files and from Python."""
