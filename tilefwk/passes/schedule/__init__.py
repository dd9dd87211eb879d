"""Passes that make a schedule from a graph, and decide what runs together and where."""
