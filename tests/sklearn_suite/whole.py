"""Usage: whole.py PYTEST_ARGUMENT...

Run another project's tests under `-p ferrolane`, then the failed ones without it. This fails if a
test passes only without it and is not in EXPECTED. It needs pytest-xdist.
"""

import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
from run import EXPECTED

# A test with no fixed seed can pass once by luck.
STOCK_RUNS = 2


class Failures:
    def __init__(self):
        self.tests = set()

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.tests.add(f"/{report.nodeid}")

    pytest_collectreport = pytest_runtest_logreport


def run_here(arguments):
    options = ["-q", "-c", "/dev/null", "--rootdir", "/", "-p", "no:cacheprovider", "-n", "auto"]
    options += ["--disable-warnings", "--tb=short", "--continue-on-collection-errors"]
    failures = Failures()
    status = pytest.main([*options, *arguments], [failures])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(f"pytest ended with {status!r}")
    return failures.tests


def failures_of(arguments):
    """Each run has a process of its own, so that the plugin leaves no trace in the next."""
    with ProcessPoolExecutor(1) as process:
        return process.submit(run_here, arguments).result()


def main():
    failed = failures_of(["-p", "ferrolane", *sys.argv[1:]])
    ours = {test for test in failed if test.split("::")[-1].split("[")[0] not in EXPECTED}
    for _ in range(STOCK_RUNS):
        if ours:
            ours -= failures_of(sorted(ours))
    return "\n".join(f"fails only under Ferrolane: {test}" for test in sorted(ours)) or None


if __name__ == "__main__":
    sys.exit(main())
