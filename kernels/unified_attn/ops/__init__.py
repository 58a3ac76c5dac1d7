"""The Triton kernels, one question a file.

A step is planned once: `prefixes` finds pages that sequences share, and `schedule` cuts the
`segments` into the items of `work_list`, as finely as `splitting` says. Each layer then runs
`portable` (and `hopper`, for long queries on that chip) over the items, and `merge` where keys
were split. Both loops take their rules from `mask`, `softmax`, `memory`, `quantization` and
`output`; `tiles` holds their sizes for each `chip`. `planning`, `running` and `warming` are the
host's side. `backward` computes gradients.
"""
