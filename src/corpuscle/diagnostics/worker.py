"""The process that runs one check. It reads the check and the settings from stdin, and writes the result as JSON."""

import os
import pickle
import pkgutil
import sys

from corpuscle.diagnostics.results import CheckResult
from corpuscle.diagnostics.runner import Check
from corpuscle.schemas.errors import CorpuscleError, summarize_error
from corpuscle.schemas.settings import Settings
from corpuscle.utils.imports import pause_garbage_collection


def run_check(check: Check, settings: Settings) -> CheckResult:
    """Run `check` in this process, and convert any exception to a failed result."""
    try:
        with pause_garbage_collection():
            function = pkgutil.resolve_name(check.function)
        return CheckResult(name=check.name, ok=True, detail=function(settings))
    except CorpuscleError as error:
        detail = " ".join(str(error).splitlines())
    except Exception as error:  # a broken library installation can raise any exception type
        detail = f"{type(error).__name__}: {summarize_error(error)}; {check.remedy}"
    return CheckResult(name=check.name, ok=False, detail=detail)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # what libraries print must not mix with the result
        output.write(run_check(*pickle.load(sys.stdin.buffer)).model_dump_json().encode())
    os._exit(0)  # a normal exit would wait for threads that are blocked on an unresponsive server
