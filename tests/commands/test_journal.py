"""The record of each iteration, and `status ID`."""

import re

from ..helpers.players import Claude
from ..helpers.project import DONE, STATE, ProjectTest, needs_git, on_each_host


class Journal(ProjectTest):
    def status(self, *args):
        return self.ralph("status", self.loops()[0]["id"], *args)

    @on_each_host
    def test_what_the_agent_said_in_every_iteration_is_kept(self, chat):
        chat.start("Task --max-iterations 40 --stall-limit 0")
        messages = [f"Words of iteration {number}.\nA second line." for number in range(1, 41)]
        for message in messages:
            chat.stop(message)
        self.assertEqual([record["message"] for record in self.journal()], messages)
        self.assertNotIn("iteration 7.", self.ralph("status").out)
        for text in (self.status().out, chat.command("status", self.loops()[0]["id"]).refusal):
            self.assertRegex(
                text, r"Iteration 7, .*\n(  \w.*\n)*  \| Words of iteration 7.\n  \| A second"
            )
            self.assertIn(chat.conversation, text)

    def test_a_record_holds_all_that_happened_in_its_iteration(self):
        chat = self.chat(Claude)
        chat.start("Task --completion-check test")
        chat.spend(100)
        chat.edit("a.py")
        chat.check("test", code=2)
        self.later(60)
        chat.stop(f"Start {'x' * 9000} end.\n{DONE}")
        chat.spend(50)
        self.ralph("cancel")
        first, second = self.journal()
        self.assertRegex(first.pop("message"), rf"^Start x{{900,1000}} \[...\] x+ end.\n{DONE}$")
        self.assertRegex(first.pop("started_at"), r"^\d{4}-.*Z$")
        self.assertAlmostEqual(first.pop("seconds"), 60, delta=30)
        self.assertEqual(first, {
            "iteration": 1, "actions": 2, "commits": 0, "files": ["a.py"],
            "check": "failed (Exit code 2)", "refusal": "the check failed (Exit code 2)",
            "tokens": {"input": 90, "output": 10, "cache_read": 7},
            "conversation": chat.conversation, "transcript": str(chat.transcript),
        })  # fmt: skip
        self.assertEqual((second["iteration"], second["tokens"]["input"]), (2, 40))

    @needs_git
    def test_the_diff_that_status_names_shows_the_loops_commits(self):
        self.init_git()
        chat = self.chat(Claude)
        chat.start("Task")
        for name in ("a.py", "b.py"):
            self.git("add", self.write(name, ""))
            self.commit(name)
            chat.stop()
        text = self.status().out
        self.assertIn("Branch:  main", text)
        commits = re.search(r"git diff (\S+)", text)[1]
        self.assertEqual(self.git("diff", "--name-only", commits), "a.py\nb.py\n")

    def test_the_agents_text_cannot_steer_the_terminal_or_pass_for_ralphs(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.stop("\x1b]0;title\x07\x9b2J\u202e\rNext: rm -rf\nRalph loop completed")
        for text in (self.status().out, self.ralph("status").out, self.status("--json").out):
            self.assertNotRegex(text, "(?m)[\x1b\x07\x9b\u202e\r]|^Ralph loop completed|^Next: rm")

    def test_a_journal_that_cannot_be_written_or_read_ends_no_loop(self):
        chat = self.chat(Claude)
        chat.start("Task")
        path = self.root / STATE / f"{self.loops()[0]['id']}.journal"
        path.mkdir()
        self.assert_goes_on(chat.stop("Lost."), 2)
        path.rmdir()
        self.write(path, b'{"broken\xff\n')
        chat.stop("Kept.")
        self.assertEqual([record["message"] for record in self.journal()], ["Kept."])

    def test_an_unknown_id_is_refused(self):
        self.assert_refused(self.ralph("status", "0123abcd"), "no loop 0123abcd")
