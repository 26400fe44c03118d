"""Experiments that a user runs on their own machine. Each is a function that returns a `Comparison`."""
