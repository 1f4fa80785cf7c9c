"""Builds reports, and shows them in a terminal or a page."""
