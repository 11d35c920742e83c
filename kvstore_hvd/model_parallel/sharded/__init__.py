"""Weights, gradients and optimizer state divided among data-parallel ranks (ZeRO stage 3).

A parameter's own arrays are this rank's shards, and the Trainer updates those. Beside them it has a
whole weight and a whole gradient, which the script's tape and graphs hold like any others, but
which have memory only while they are needed. So a block runs once, as it is, and MXNet
differentiates it.
"""
