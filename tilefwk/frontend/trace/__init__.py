"""The graph under construction, and the memory that a kernel's tensors name."""
