"""The backward loop on sm_90, in Gluon.

One program stays on each SM and draws tiles of 128 keys. Its `loader` warps stream the queries
that see them through a `pipeline`. Each of two groups of `multiplier` warps keeps the gradients
of 64 keys and values in registers, and works out a part of each query tile's gradient, which
`results` adds to memory. Heads above 128 leave no registers for that, and have the `wide` kernel.
"""
