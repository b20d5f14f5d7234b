"""Tool calls with no loop start no Python, and a loop misses none, in every real host."""

from ..helpers import wiring
from ..helpers.project import DONE


class Skipping:
    def calls(self, count):
        return [self.shell(f"echo {number}") for number in range(count)]

    def test_a_turn_of_20_calls_with_no_loop_starts_python_at_most_4_times(self):
        folder, starts = wiring.counting_python(self)
        self.lab.env["PATH"] = f"{folder}:{self.lab.env['PATH']}"
        self.write(self.lab.home / ".profile", f'PATH="{folder}:$PATH"')  # for a login shell
        run = self.headless("Hello", [*self.calls(20), "Done."])
        self.assertEqual(len(run.requests), 21, run.output)
        self.assertIn(len(starts.read_text()), (2, 3, 4))

    def test_a_loop_that_the_agent_starts_in_mid_turn_sees_every_later_call(self):
        setup = self.shell("python3 ralph.py setup Task --completion-check true")
        self.headless("Hello", [*self.calls(2), setup, *self.calls(3), self.shell("true"), DONE])
        self.assert_loop(status="completed")
        self.assertEqual([record["actions"] for record in self.journal()], [5])

    def test_a_loop_that_a_terminal_starts_in_mid_turn_sees_every_call_of_its_own_turn(self):
        setup = {
            **self.shell("echo a"),
            "run": "python3 ralph.py setup Task --completion-check true",
        }
        script = [*self.calls(2), setup, "Hello.", *self.calls(3), self.shell("true"), DONE]
        self.headless("Hello", script)
        self.assert_loop(status="completed")
        self.assertEqual(self.journal()[-1]["actions"], 4)

    def test_a_loop_sees_every_call_of_an_agent_that_has_entered_a_nested_repository(self):
        enter = self.shell("git init -q vendor && cd vendor")
        self.headless(f"{self.loop} Task", [enter, *self.calls(3), DONE])
        self.assertEqual([record["actions"] for record in self.journal()], [4])
