"""Remove each of ralph.py's guards in a scratch copy, and see that its test then fails."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
GUARDS = [  # the test in test_faults.py, the guard's code, and what takes its place
    ("Killed.test_at_any_point_of_a_turn", 'draft = path + ".ralph-tmp"', 'draft = path + ".ralph-tmp"; open(path, "w").close()'),
    ("Killed.test_at_any_point_of_a_move", 'move(self.slot, earlier.file(".json"))', "pass"),
    ("Killed.test_at_any_point_of_a_move", '"old_file": path,', '"old_file": delete(path) or path,'),
    ("Killed.test_its_lock_dies_with_it", "os.O_CREAT | os.O_WRONLY, 0o666", "os.O_CREAT | os.O_EXCL | os.O_WRONLY"),
    ("Races.test_cancel_beats_a_hook_in_flight", "        loop = loop_for(store, event)\n", "        loop = seen\n"),
    ("Races.test_a_duplicate_hook_counts_no_second_turn", "loop.iteration != seen.iteration", "False"),
    ("Races.test_parallel_tool_hooks_lose_nothing", "os.lockf(descriptor, os.F_TLOCK, 0)", "pass"),
    ("Races.test_twenty_conversations", "digest(event.host + event.conversation)", "digest(event.host)"),
    ("BadState.test_truncated", "if not state and not os.path.exists(path):", "if not state:"),
    ("BadState.test_edited", "if not (whole and ", "if not ("),
    ("BadState.test_newer", '"version")) > FORMAT', '"version")) > 99'),
    ("BadState.test_deleted", "if not state and not os.path.exists(path):", "if False:"),
    ("BadState.test_it_harms_no_other_loop_and_a_new_one_sets_it_aside", 'move(self.slot, "%s.%s.unread" % (self.slot, loop.id))', "pass"),
    ("BadState.test_an_edited_prompt_path_stays_in_the_project", " and inside(loop.root, path) and ", " and "),
    ("BadState.test_state_of_format_1_opens_whole", "    idle = 0\n", "    idle = 0\n    added = 0\n"),
    ("Writing.test_a_failed_save_stops_the_agent_and_keeps_the_state", "            return os.replace(source, target)\n        except OSError as error:\n", "            return os.replace(source, target)\n        except OSError as error:\n            return\n"),
    ("Writing.test_an_unwritable_log_ends_no_loop", "            except OSError:\n                return\n", "            except KeyError:\n                return\n"),
    ("BadInput.test_a_hook_with_bad_input_or_arguments_lets_the_agent_stop", "if wired_for not in HOSTS:", "if False:"),
    ("BadInput.test_a_bug_of_ours_does_too", "except Exception as error:", "except RalphError as error:"),
    ("BadInput.test_no_mode_exits_2_which_a_host_takes_for_go_on", "return 1 if stop.code else 0", "return stop.code"),
]  # fmt: skip


def passes(copy, source, test):
    compile(source, "ralph.py", "exec")  # a syntax error would fail any test
    (copy / "ralph.py").write_text(source, "utf-8")
    command = [sys.executable, "-B", "-m", "unittest", f"tests.test_faults.{test}"]
    return subprocess.run(command, cwd=copy, capture_output=True).returncode == 0


def main(copy):
    for name in ("tests", "plugin"):
        shutil.copytree(REPO / name, copy / name)
    source, failed = (REPO / "ralph.py").read_text("utf-8"), 0
    for test, guard, replacement in GUARDS:
        assert source.count(guard) == 1, f"ralph.py no longer has exactly one {guard!r}"
        without = source.replace(guard, replacement)
        bites = passes(copy, source, test) and not passes(copy, without, test)
        failed += not bites
        print(f"{'fails without its guard' if bites else 'DOES NOT BITE'}: {test}")
    print(f"{len(GUARDS) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
