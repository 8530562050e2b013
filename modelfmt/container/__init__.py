"""The container format: `header | segments | metadata`. `docs/format.md` specifies it.

Begin with `reader` or `writer`. Both rest on `header` and on `metadata`. The metadata holds the
`indexes` of segments and weights, and `records` reads and writes its tables as the schema says.
"""
