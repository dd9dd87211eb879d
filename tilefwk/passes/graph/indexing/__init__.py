"""Gathers and scatters, in terms of what the hardware has: DMA, atomic adds, and a gather within UB."""
