"""Turns a pruned model into one that is smaller and faster where it is deployed."""
