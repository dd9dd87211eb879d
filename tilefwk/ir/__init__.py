"""The three IRs: the graph, the schedule and the tile program. Each has its nodes and a verifier."""
