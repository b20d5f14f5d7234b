"""Run the tests in the given modules or folder, and close on a line `N passed, N failed`."""

import sys
import unittest
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]


def modules(name):
    """A folder stands for the test files directly in it; anything else is a dotted name."""
    files = sorted((REPO / name).glob("test_*.py"))
    return [".".join(path.relative_to(REPO).with_suffix("").parts) for path in files] or [name]


def main(names):
    sys.path[0] = str(REPO)
    suite = unittest.defaultTestLoader.loadTestsFromNames(m for n in names for m in modules(n))
    total = suite.countTestCases()
    result = unittest.TextTestRunner(stream=sys.stdout).run(suite)
    failures = result.failures + result.errors
    failed = len({getattr(test, "test_case", test).id() for test, _ in failures})
    skipped = len(result.skipped)
    tail = f", {skipped} skipped" if skipped else ""
    print(f"{total - failed - skipped} passed, {failed} failed{tail}")
    return 0 if result.wasSuccessful() else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["tests"]))
