"""Runs the checks concurrently, each in its own process, so that one that hangs or crashes cannot affect another."""

import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from corpuscle.diagnostics.results import CheckResult, DoctorReport
from corpuscle.schemas.settings import Settings

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    """One diagnostic check and its timeout."""

    name: str
    function: str  # "module:name" of a function that takes the settings, and returns the detail or raises
    timeout_seconds: float
    remedy: str  # for a timeout, a crash or an unexpected exception


_STORAGE = "corpuscle.diagnostics.storage_checks"
_COMPUTE = "corpuscle.diagnostics.compute_checks"
CHECKS = (
    Check("corpus", f"{_STORAGE}:check_corpus", 45, "check --corpus, AWS_ENDPOINT_URL and the network"),
    Check("sources", f"{_STORAGE}:check_sources", 45, "check that the corpus and its sources are reachable"),
    Check("disk", f"{_STORAGE}:check_disk", 45, "check TMPDIR and CORPUSCLE_CACHE_DIR"),
    Check("ray", "corpuscle.ray_jobs.health:check_ray", 90, "check RAY_ADDRESS, RAY_TMPDIR and this machine's load"),
    Check("prefect", "corpuscle.flows.health:check_prefect", 60, "check PREFECT_API_URL and PREFECT_HOME"),
    Check("gpu", f"{_COMPUTE}:check_gpu", 90, "check the NVIDIA driver, or set CUDA_VISIBLE_DEVICES=-1"),
    Check("ocr", f"{_COMPUTE}:check_ocr", 90, "reinstall the OCR engine, or change the ocr setting"),
    Check("model", f"{_COMPUTE}:check_model", 180, "check --llm-url and --llm-model"),
)


def run_checks(settings: Settings, checks: Sequence[Check] = CHECKS) -> DoctorReport:
    """Run `checks`, and return one result for each, in order."""
    _logger.info("running checks: %s", ", ".join(check.name for check in checks))
    with ThreadPoolExecutor(len(checks)) as pool, ExitStack() as cleanup:  # on Ctrl-C, kill before waiting
        processes = []
        for _ in checks:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "corpuscle.diagnostics.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            cleanup.callback(_kill_process_group, process)
            processes.append(process)
        items = list(pool.map(partial(_collect_result, settings), checks, processes))
    _logger.info("%d of %d checks passed", sum(item.ok for item in items), len(items))
    return DoctorReport(items=items, total=len(items))


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _collect_result(settings: Settings, check: Check, process: subprocess.Popen[bytes]) -> CheckResult:
    try:
        output, _ = process.communicate(pickle.dumps((check, settings)), check.timeout_seconds)
        return CheckResult.model_validate_json(output)
    except subprocess.TimeoutExpired:
        _kill_process_group(process)
        cause = f"timed out after {check.timeout_seconds:g} s"
    except ValueError:
        cause = f"the check's process exited with status {process.returncode}"
    _logger.debug("check %s returned no result: %s", check.name, cause)
    return CheckResult(name=check.name, ok=False, detail=f"{cause}; {check.remedy}")
