"""The readers of vendors' own files: one module or package for each format in `registry`."""
