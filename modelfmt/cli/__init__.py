"""The `modelfmt` command. `main` imports only the module of the subcommand that was chosen.

Each such module is a thin layer over the library, with two functions: `configure(parser)` adds its
arguments, and `run(args)` does the work, prints the result and returns the exit code. The module's
docstring opens the subcommand's `--help`, line for line as it is written.
"""
