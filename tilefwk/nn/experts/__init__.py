"""Mixture of experts: route tokens, sort them by expert, multiply each group by its own weight, and mix the results.

Which token goes where is known only on the chip, and the host never reads it.
"""
