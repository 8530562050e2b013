"""The container format: `header | segments | metadata`. `docs/format.md` specifies it.

Begin with `reader` or `writer`. Both rest on `header` and on `metadata`, which holds the `indexes`
of segments and weights, and whose tables `records` takes from the schema.
"""
