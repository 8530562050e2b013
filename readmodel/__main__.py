"""The entry point of the `readmodel` process. The command itself is `readmodel.main.main`."""

import gc


def run() -> int:
    """Run the command with the garbage collector tuned for a short life, and return its code."""
    # Most of the time goes to imports and parsing, which make many objects but little garbage.
    # The threshold is raised before the import, so that the collector does not slow it down.
    gc.set_threshold(200_000)
    from readmodel.main import main

    exit_code = main()
    gc.freeze()  # otherwise the collector would walk every object again as the process exits
    return exit_code


if __name__ == "__main__":
    raise SystemExit(run())
