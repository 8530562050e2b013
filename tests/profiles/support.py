from tests.support import modelfmt_cli


def profile(*arguments):
    return modelfmt_cli("profile", *arguments)


def imported(*arguments):
    """Return the only run in some logs, and the warnings."""
    result = profile("import", *arguments, "--json").json
    (run,) = result["profiles"]
    return run, result["warnings"]


def caveats(*arguments):
    """Return whether a comparison is unfair under each rule that it has a caveat for."""
    found = profile("compare", *arguments, "--json").json["caveats"]
    return {caveat["rule"]: caveat["unfair"] for caveat in reversed(found)}
