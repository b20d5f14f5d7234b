"""Run test modules side by side, and close on a line `N passed, N failed`.

Each argument is a folder, which stands for the test files directly in it, or a dotted name.
"""

import io
import sys
import unittest
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]


def modules(name):
    files = sorted((REPO / name).glob("test_*.py"))
    return [".".join(path.relative_to(REPO).with_suffix("").parts) for path in files] or [name]


def count_tests(outcomes):
    """Count the tests in a list of outcomes, in which each subtest has its own entry."""
    return len({getattr(test, "test_case", test).id() for test, _ in outcomes})


def run(name):
    """Return a module's report, and how many of its tests passed, failed and were skipped."""
    sys.path[0], details = str(REPO), io.StringIO()
    suite = unittest.defaultTestLoader.loadTestsFromName(name)
    total = suite.countTestCases()
    result = unittest.TextTestRunner(stream=details).run(suite)
    problems = result.failures + result.errors
    failed, skipped = count_tests(problems), count_tests(result.skipped)
    passed = total - count_tests(problems + result.skipped)
    return f"{name}: {details.getvalue() if failed else 'ok'}", passed, failed, skipped


def main(names):
    totals = [0, 0, 0]
    with ProcessPoolExecutor() as pool:
        for report, *counts in pool.map(
            run, [module for name in names for module in modules(name)]
        ):
            print(report.encode("ascii", "backslashreplace").decode(), flush=True)
            totals = [total + count for total, count in zip(totals, counts)]
    passed, failed, skipped = totals
    print(f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else ""))
    return int(failed > 0 or passed == 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["tests"]))
