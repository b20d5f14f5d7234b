"""Nights with --fresh: `setup`, and then what `script` prints, against a real host."""

import re
import shlex

from ..helpers import wiring
from ..helpers.project import DONE
from .lab import BIN
from .plans import ASIDE

TICK = "sed -i '0,/false/s//true/' prd.json; echo OUTPUT-$((1000+{n}))"
PLAN = '--tasks prd.json --completion-check "make test"'
KILL = {"text": "Too late.", "run": "kill -9 -$(cat ../host.pid)"}
IN_OWN_GROUP = """setsid -w sh -c 'echo $$ > ../host.pid; exec "$@"' -"""
FAKE_CLOCK = """\
import os, sys, time
def sleep(seconds, sleep=time.sleep):
    if "next" not in sys.argv:
        return sleep(seconds)
    with open(os.path.join(os.path.dirname(__file__), "waits"), "a") as file:
        print(seconds, file=file)
time.sleep = sleep
"""


class Fresh:
    script_arguments = ""  # what a CI job would add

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

    def recipe(self, options=PLAN):
        """Return the README's line for a night."""
        if options == PLAN and not (self.root / "prd.json").exists():
            self.plan(3)
        return f"python3 ralph.py setup --fresh {options} && {self.script_line()}"

    def script_line(self):
        return f"python3 ralph.py script {self.host} {self.script_arguments} | sh"

    def run_lines(self, lines, script):
        return self.lab.cli("-c", lines, program="sh", script=script, timeout=500)

    def wrap_host(self, wrapper="", after=""):
        """Put a command on the PATH that starts the host in another way."""
        host = shlex.quote(str(BIN / self.host))
        line = f'{wrapper} {host} "$@"' + (f"; {host} {after}" if after else "")
        path = self.write(f"../bin/{self.host}", f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)
        self.lab.env["PATH"] = f"{path.parent}:{self.lab.env['PATH']}"

    def fake_clock(self):
        """Make `next` skip its waits. Return a function that tells how many seconds they were."""
        self.lab.env["PYTHONPATH"] = str(self.write("../clock/sitecustomize.py", FAKE_CLOCK).parent)
        waits = self.write("../clock/waits", "")
        return lambda: round(sum(map(float, waits.read_text().split())))

    def specs(self):
        """Write a folder of four specs, and return the README's line for it."""
        for n in range(1, 5):
            self.write(f"specs/{n}.md", f"The file r{n} exists.\n")
        self.write("specs/screen.png", b"\x89PNG\0\0")
        self.write("Makefile", "test:\n\ttrue\n")
        return self.recipe('--completion-spec specs --completion-check "make test"')

    def close_gaps(self, *numbers):
        """Return the steps of an audit that adds these tasks, and does them."""
        tasks = "".join(f"- [ ] The file r{n} exists.\\n" for n in numbers)
        steps = [self.shell(f"printf -- '{tasks}' >> specs.tasks.md")]
        for n in numbers:
            tick = f"sed -i '/r{n}/s/\\[ ]/[x]/' specs.tasks.md"
            steps += [self.shell(f"touch r{n}"), self.shell("make test"), self.shell(tick)]
        return [*steps, "The gaps are closed."]

    def assert_built(self, script, runs, audits):
        run = self.run_lines(f"({self.specs()}) > night.log 2>&1", script)
        self.assertEqual((run.code, len(run.requests)), (0, len(script)), self.read("night.log"))
        self.assertEqual(sum("[Ralph loop iteration" in turn for turn in run.turns), runs)
        self.assertEqual(len(list(self.root.glob("r[1-4]"))), 4)
        self.assert_loop(status="completed", iteration=runs, audits=audits, review=[])
        return run

    def test_a_folder_of_specs_completes_in_two_runs(self):
        self.assert_built([*self.close_gaps(1, 2, 3, 4), self.shell("make test"), DONE], 2, [4, 0])
        self.assertEqual(self.read("night.log").count(" completed: "), 1)

    def test_a_first_run_that_leaves_a_requirement_out_completes_in_three(self):
        script = [*self.close_gaps(1, 2, 3), *self.close_gaps(4), self.shell("make test"), DONE]
        self.assert_built(script, 3, [3, 1, 0])

    def test_a_host_that_is_killed_in_mid_spec_loses_no_finished_task(self):
        waited, steps = self.fake_clock(), self.close_gaps(1, 2, 3, 4)
        self.wrap_host(IN_OWN_GROUP)
        run = self.assert_built(
            [*steps[:7], KILL, *steps[7:], self.shell("make test"), DONE], 3, [4, 0]
        )
        self.assertRegex(run.turns[8], "(?s)cut off.*next one: The file r3")
        self.assertEqual(waited(), 10)

    def test_a_plan_of_12_whose_third_task_always_fails_ends_with_11_done(self):
        self.checklist(12)
        script = []
        for n in [1, 2, *[3] * 5, *range(4, 13), 3]:
            work = "echo {n} > broken" if n == 3 else f"rm -f broken; touch {n}.txt"
            script += [self.shell(work), self.shell("sh check.sh")]
            script += ["It fails."] if n == 3 else [self.tick(rf"{n}\."), "Done."]
        self.write("check.sh", "if [ -e broken ]; then exit 3; fi")
        options = "--tasks plan.md --completion-check 'sh check.sh' --max-iterations 17"
        run = self.run_lines(self.recipe(options), script)
        self.assertEqual((run.code, len(run.requests)), (1, len(script)), run.output)
        self.assert_loop(tasks={"done": 11, "total": 12})
        self.assert_loop(postponed=[{"task": "Task 3.", "attempts": 6}])

    def test_under_sh_e_with_an_open_pipe_a_server_error_is_outlasted(self):
        waited, script = self.fake_clock(), [{"status": 503}, *self.plan(1)]
        self.without_retries()
        line = self.recipe().replace("| sh", "> ../night.sh")
        run = self.run_lines(f"{line} && mkfifo ../pipe && sh -e ../night.sh <> ../pipe", script)
        self.assertEqual((run.code, len(run.requests)), (0, len(script)), run.output)
        self.assertEqual(waited(), 10 if self.host == "gemini" else 600)

    def test_the_output_may_go_to_nohup_out_through_tee(self):
        script = self.plan(1)
        run = self.run_lines(f"({self.recipe()}) 2>&1 | tee nohup.out", script)
        self.assert_loop(status="completed", iteration=1)
        self.assertEqual(len(run.requests), len(script))

    def test_a_run_that_timeout_ends_is_repeated(self):
        waited, script = self.fake_clock(), self.plan(1)
        expire = {"text": "Too late.", "run": "kill -ALRM $(cat ../timeout.pid); sleep 20"}
        self.wrap_host("""sh -c 'echo $$ > ../timeout.pid; exec timeout 200 "$@"' -""")
        run = self.run_lines(self.recipe(), [expire, *script])
        self.assertEqual((run.code, waited()), (0, 10), run.output)
        self.assertNotIn("the user", run.output.partition("Waiting 10s")[0].splitlines()[-1])

    def test_a_task_is_set_aside_and_after_the_advised_resume_the_script_goes_on(self):
        steps = self.plan(2)
        tick_last = self.shell("sed -i '/S2/,$s/false/true/' prd.json")
        run = self.run_lines(self.recipe(), [ASIDE, tick_last, "Ticked the second."])
        self.assertEqual(run.code, 1, run.output)
        self.assert_loop(status="blocked", tasks={"done": 1, "total": 2})
        self.assertRegex(run.output, r"Needs: +S1: .*\s+the billing key")
        wiring.run_command(re.findall("Next: +(.*)", run.output)[-1], self.root, None)
        run = self.run_lines(self.script_line(), steps[2:])
        self.assertEqual(run.code, 0, run.output)
        self.assertRegex(run.turns[0], "(?s)YOUR ANSWER.*next one: S1")

    def test_no_run_holds_an_earlier_ones_output_and_another_conversation_is_left_alone(self):
        script = [*self.plan(3), {"when": "UNRELATED", "text": DONE}]
        self.wrap_host(after=f"{shlex.join(self.headless_words)} UNRELATED")
        run = self.run_lines(self.recipe(), script)
        self.assertEqual(run.code, 0, run.output)
        own = [request for request in run.requests if "UNRELATED" not in request["newest"]]
        self.assertEqual(len(run.requests) - len(own), 3)
        outputs = [set(re.findall(r"OUTPUT-1\d+", request["whole"])) for request in own]
        self.assertEqual([len(found) for found in outputs], [0, 1] * 3 + [1])
        self.assertAlmostEqual(len(own[4]["whole"]) / len(own[2]["whole"]), 1, delta=0.05)
        total = sum(n for n, request in enumerate(run.requests, 1) if request in own)
        self.assertEqual(self.loops()[0]["tokens"]["output"], 10 * total)

    def test_with_the_hooks_not_loaded_the_script_ends_after_one_run(self):
        self.ralph("install", self.host, "--remove")
        run = self.run_lines(self.recipe(), ["Working."])
        self.assertEqual((run.code, len(run.requests)), (1, 1))
        self.assertIn("no hook saw its last run", run.output)

    def test_the_agents_commands_can_be_interrupted_though_the_host_is_in_the_background(self):
        probe = self.shell("grep SigIgn /proc/self/status > ignored.txt")
        self.run_lines(self.recipe("Task"), [probe, DONE])
        self.assertEqual(int(self.read("ignored.txt").split()[1], 16) & 2, 0)

    def test_ctrl_c_cancels_and_after_a_resume_a_second_setup_names_the_script(self):
        script = [{"text": "Too late.", "delay": 60}]
        with self.lab.terminal("-c", self.recipe(), program="bash", script=script) as shell:
            shell.wait(lambda: shell.requests)
            shell.keys("C-c")
            shell.wait(self.status_is("cancelled"))
            self.assertEqual(len(shell.requests), 1)
        self.ralph("setup", "--resume")
        stricter = self.recipe(f"{PLAN} --protect Makefile --max-tokens 1M")
        run = self.run_lines(stricter, ["Never asked."])
        self.assertEqual((run.code, run.requests), (1, []))
        self.assertIn(f"script {self.host} | sh", run.output)

    def test_at_signs_arrive_as_they_are(self):
        self.write("tests/smoke.ts", "")
        self.write("plan.md", "- [ ] Document @param for a@b.c")
        options = "--tasks plan.md --completion-check 'echo --grep @smoke' --max-iterations 1"
        run = self.run_lines(self.recipe(options), ["Working."])
        self.assertRegex(run.turns[0], "(?s)Document @param for a@b.c\n.*`echo --grep @smoke`")
        self.assertNotIn("tests/smoke.ts", run.turns[0])
