"""Runs a network for any number of callers: its `weights`, the `runner` of one pass, and the `scheduler` of many."""
