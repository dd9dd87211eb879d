"""Python's control flow under the tracer: loops, branches, and the variables that cross them."""
