"""The README's shell loop for --fresh, run as it stands against a real host."""

import re

from .. import wiring
from ..support import DONE, REPO
from .plans import ASIDE

README = (REPO / "README.md").read_text("utf-8")
CLAUDES_LINE = re.compile(r"claude -p .*")
TICK = "sed -i '0,/false/s//true/' prd.json; echo OUTPUT-$((1000+{n}))"
FAKE_CLOCK = """\
import os, time
def sleep(seconds):
    with open(os.path.join(os.path.dirname(__file__), "waits"), "a") as file:
        print(seconds, file=file)
time.sleep = sleep
"""


def readme_block(language):
    blocks = re.findall(rf"(?s)```{language}\n(.*?)```", README)
    (block,) = (block for block in blocks if "ralph.py next" in block)
    return block


class Fresh:
    def plan(self, tasks):
        """Write a plan, and return the steps of an agent that does one task in each run."""
        stories = [
            {"id": f"S{n}", "title": f"R\xe9parer {n}", "passes": False}
            for n in range(1, tasks + 1)
        ]
        self.write("prd.json", {"userStories": stories})
        self.write("Makefile", "test:\n\t! grep false prd.json\n")
        steps = [self.shell(TICK), "Ticked one."] * (tasks - 1)
        return [*steps, self.shell(TICK), self.shell("make test"), DONE]

    def recipe(self, wrapper=""):
        """Return the README's lines, with this host's line from the table below them."""
        if not (self.root / "prd.json").exists():
            self.plan(3)
        line = re.search(rf'\| `([^`]*{self.host} [^`]*"\$prompt"[^`]*)` \|', README)[1]
        return CLAUDES_LINE.sub(
            lambda _: f"{wrapper} env {line}" if wrapper else line, readme_block("sh")
        )

    def run_lines(self, lines, script):
        return self.lab.cli("-c", lines, program="sh", script=script, timeout=300)

    def fake_clock(self):
        """Make `next` skip its waits. Return a function that tells how many seconds they were."""
        self.lab.env["PYTHONPATH"] = str(self.write("../clock/sitecustomize.py", FAKE_CLOCK).parent)
        waits = self.write("../clock/waits", "")
        return lambda: round(sum(map(float, waits.read_text().split())))

    def test_a_ten_task_plan_completes_although_the_host_is_killed_and_meets_a_server_error(self):
        waited, script = self.fake_clock(), self.plan(10)
        self.without_retries()
        script.insert(12, {"status": 503})
        script.insert(4, {"text": "Too late.", "run": "kill -9 -$(cat ../host.pid)"})
        in_own_group = """setsid -w sh -c 'echo $$ > ../host.pid; exec "$@"' -"""
        run = self.run_lines(self.recipe(in_own_group), script)
        self.assertEqual((run.code, len(run.requests)), (0, len(script)), run.output)
        self.assertEqual(waited(), 10 + (10 if self.host == "gemini" else 600))
        self.assert_loop(status="completed", iteration=10, tasks={"done": 10, "total": 10})

    def test_a_run_that_timeout_ends_is_repeated(self):
        waited, script = self.fake_clock(), self.plan(1)
        expire = {"text": "Too late.", "run": "kill -ALRM $(cat ../timeout.pid); sleep 20"}
        wrapper = """sh -c 'echo $$ > ../timeout.pid; exec timeout 200 "$@"' -"""
        run = self.run_lines(self.recipe(wrapper), [expire, *script])
        self.assertEqual((run.code, waited()), (0, 10), run.output)
        self.assertNotIn("the user", run.output.partition("Waiting 10s")[0].splitlines()[-1])

    def test_a_task_is_set_aside_and_after_the_advised_resume_the_script_goes_on(self):
        steps = self.plan(2)
        tick_last = self.shell("sed -i '/S2/,$s/false/true/' prd.json")
        run = self.run_lines(self.recipe(), [ASIDE, tick_last, "Ticked the second."])
        self.assertEqual(run.code, 1, run.output)
        self.assert_loop(status="blocked", tasks={"done": 1, "total": 2})
        self.assertRegex(run.output, r"set aside: S1: .* \(the billing key\)")
        wiring.run_command(re.search("Next: (.*)", run.output)[1], self.root, None)
        run = self.run_lines(self.recipe(), steps[2:])
        self.assertEqual(run.code, 0, run.output)
        self.assertRegex(run.turns[0], "(?s)YOUR ANSWER.*next one: S1")

    def test_a_three_task_plan_completes_and_another_conversation_is_left_alone(self):
        script = [*self.plan(3), {"when": "UNRELATED", "text": DONE}]
        unrelated = re.search(r"(?m)^  .*", self.recipe())[0].replace("$prompt", "UNRELATED")
        run = self.run_lines(self.recipe().replace("\ndone\n", f"\n{unrelated}\ndone\n"), script)
        self.assertEqual(run.code, 0, run.output)
        asked = [re.findall(r"next one: (S\d)|(UNRELATED)", turn)[:1] for turn in run.turns]
        order = ["".join(found[0]) for found in asked if found]
        self.assertEqual(order, ["S1", "UNRELATED", "S2", "UNRELATED", "S3", "UNRELATED"])
        self.assert_loop(status="completed", iteration=3, tasks={"done": 3, "total": 3})

    def test_no_run_holds_an_earlier_ones_output_and_requests_do_not_grow(self):
        script = self.plan(4)
        run = self.run_lines(self.recipe(), script)
        self.assertEqual((run.code, len(run.requests)), (0, len(script)), run.output)
        outputs = [set(re.findall(r"OUTPUT-1\d+", request["whole"])) for request in run.requests]
        self.assertEqual([len(found) for found in outputs], [0, 1] * 4 + [1])
        second, last = (len(run.requests[index]["whole"]) for index in (2, 6))
        self.assertAlmostEqual(last / second, 1, delta=0.05)
        total = sum(range(len(script) + 1))
        self.assertEqual(self.loops()[0]["tokens"]["output"], 10 * total)

    def test_with_the_hooks_not_loaded_the_shell_loop_ends_after_one_run(self):
        self.ralph("install", self.host, "--remove")
        run = self.run_lines(self.recipe(), ["Working."])
        self.assertEqual((run.code, len(run.requests)), (1, 1))
        self.assertIn("no hook saw its last run", run.output)

    def test_ctrl_c_ends_the_shell_loop(self):
        script = [{"text": "Too late.", "delay": 60}]
        with self.lab.terminal("-c", self.recipe(), program="bash", script=script) as shell:
            shell.wait(lambda: shell.requests)
            shell.keys("C-c")
            shell.wait(lambda: not shell.screen())
            self.assertEqual(len(shell.requests), 1)
        self.assertEqual(self.ralph("next").code, 1)
        self.assert_loop(status="cancelled", iteration=1)
