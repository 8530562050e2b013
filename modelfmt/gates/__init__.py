"""The gates: commands that can stop a release by saying no.

`verify` asks whether a file is intact, `diff` whether a new model would break the callers of an old
one, `check` whether files meet a `policy`, and `fit` whether models fit in memory. A gate never
passes on a guess: what a file does not state cannot satisfy a rule or a limit.
"""
