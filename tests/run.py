"""Run test modules side by side, and close on a line `N passed, N failed`.

Each argument is a folder of test files, or a dotted name. The default is all folders but hosts/.
A module has its own process, which is killed if one test takes over TEST_SECONDS (default 600).
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
TEST_SECONDS = float(os.environ.get("TEST_SECONDS", "600"))
WORKERS = (os.cpu_count() or 1) + 1  # The hosts' tests spend much of their time waiting.


def modules(name):
    files = sorted((REPO / name).glob("test_*.py"))
    return [".".join(path.relative_to(REPO).with_suffix("").parts) for path in files] or [name]


def usual_folders():
    return sorted({path.parent for path in REPO.glob("tests/*/test_*.py")} - {REPO / "tests/hosts"})


def count_tests(outcomes):
    """Count the tests in a list of outcomes, in which each subtest has its own entry."""
    return len({getattr(test, "test_case", test).id() for test, _ in outcomes})


def run_here(name, folder):
    """Run a module. Keep the current test's name in a folder, and leave the counts there."""

    class Result(unittest.TextTestResult):
        def startTest(self, test):
            (folder / "running").write_text(test.id())
            super().startTest(test)

    sys.path[0] = str(REPO)
    suite = unittest.defaultTestLoader.loadTestsFromName(name)
    total = suite.countTestCases()
    result = unittest.TextTestRunner(resultclass=Result).run(suite)
    problems = result.failures + result.errors
    passed = total - count_tests(problems + result.skipped)
    counts = [passed, count_tests(problems), count_tests(result.skipped)]
    (folder / "counts").write_text(json.dumps(counts))


def hangs(process, running):
    """Wait for a process. Kill it and return True if it stays in one test for too long."""
    while process.poll() is None:
        if time.time() - running.stat().st_mtime > TEST_SECONDS:
            process.kill()
            process.wait()
            return True
        time.sleep(0.1)
    return False


def run(name, folder):
    """Return a module's report, and how many of its tests passed, failed and were skipped."""
    folder.mkdir()
    running, output, counts = folder / "running", folder / "output", folder / "counts"
    running.write_text("its start")
    with output.open("wb") as file:
        command = [sys.executable, __file__, "--here", name, str(folder)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        hung = hangs(process, running)
    details = output.read_text(errors="replace")
    if not counts.exists():
        cause = f"was killed after {TEST_SECONDS:g} s" if hung else "died"
        return f"{name}: {cause} in {running.read_text()}\n{details}", 0, 1, 0
    passed, failed, skipped = json.loads(counts.read_text())
    return f"{name}: {details if failed else 'ok'}", passed, failed, skipped


def main(names):
    totals = [0, 0, 0]
    names = [module for name in names for module in modules(name)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(WORKERS) as pool:
        folders = [Path(scratch, str(number)) for number in range(len(names))]
        for report, *counts in pool.map(run, names, folders):
            print(report.encode("ascii", "backslashreplace").decode(), flush=True)
            totals = [total + count for total, count in zip(totals, counts)]
        passed, failed, skipped = totals
        print(f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else ""))
    return int(failed > 0 or passed == 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        run_here(sys.argv[2], Path(sys.argv[3]))
    else:
        sys.exit(main(sys.argv[1:] or usual_folders()))
