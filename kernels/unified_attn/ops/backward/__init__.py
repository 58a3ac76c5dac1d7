"""Gradients of attention over packed keys.

The weights are computed again from the log-sum-exps, a tile at a time, so memory stays linear.
`rows` prepares two numbers for each query. Then `portable` runs one loop for the gradients of
keys and values and another for those of queries: seven matrix products, summed in a fixed order.
`hopper` needs only five, because its one loop adds to the queries' gradients atomically.
Where a KV head's query heads were shared out among units, `rows` adds up their gradients.

All take their work from `units`, their mask from `band` and their weights from `weights`; `tiles`
holds their sizes. `running` is the host's side.
"""
