"""Attention. Keys are visited a block at a time, with a running softmax, so no matrix of all the scores ever exists.

`running` is that softmax, `keys` says where a block of keys lies, and `scoring` which keys a query sees. `decoding`
splits long sequences for few queries. The other files are the kernels.
"""
