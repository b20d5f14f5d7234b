"""`<set-aside>`: going on past a task that cannot be done."""

import re

from ..helpers.briefings import Briefing
from ..helpers.players import Claude
from ..helpers.project import DONE, ProjectTest, on_each_cli, on_each_host

ASIDE = "I have no key for this.\n<set-aside>the billing key</set-aside>"


class SetAside(ProjectTest):
    def plan(self, *titles):
        self.write("plan.md", "".join(f"- [ ] {title}\n" for title in titles))

    def tick(self, title):
        self.write("plan.md", self.read("plan.md").replace(f"[ ] {title}\n", f"[x] {title}\n"))

    def work(self, chat, briefing):
        """Do the task in a briefing, unless it is the impossible one."""
        title = briefing.task
        if title == "Task 3":
            return chat.stop(ASIDE)
        self.tick(title)
        self.write(f"{title}.py", "")
        chat.shell("./work")
        return chat.stop("Finished that one.")

    def assert_only_the_third_is_left(self):
        aside = [{"task": "Task 3", "reason": "the billing key"}]
        self.assert_loop(status="blocked", tasks={"done": 14, "total": 15}, set_aside=aside)
        shown = self.ralph("status").out
        self.assertRegex(shown, r"(?s)set aside\n.*Needs: +Task 3\s+the billing key.*YOUR ANSWER")

    @on_each_host
    def test_a_plan_of_15_with_one_impossible_task_ends_blocked_at_14(self, chat):
        self.plan(*(f"Task {number}" for number in range(1, 16)))
        briefing = chat.start("--tasks plan.md --max-iterations 15").context
        while briefing:
            briefing = self.work(chat, briefing).refeed
        self.assert_only_the_third_is_left()
        briefing = chat.start("--resume It is in .env --max-iterations 16").context
        self.assertEqual(briefing.task, "Task 3")
        self.tick("Task 3")
        self.assert_stops(chat.stop(DONE), "completed", set_aside=[])

    @on_each_cli
    def test_it_does_so_with_fresh_runs_too(self, chat):
        self.plan(*(f"Task {number}" for number in range(1, 16)))
        self.ralph("setup", "--fresh", "--tasks", "plan.md", "--max-iterations", "20")
        while briefing := Briefing(self.ralph("next").out):
            run = self.chat(type(chat))
            run.say(briefing)
            self.work(run, briefing)
            run.close()
        self.assert_only_the_third_is_left()

    def start(self, *titles, options=""):
        self.plan(*titles)
        self.claude = self.chat(Claude)
        self.claude.start(f"--tasks plan.md {options}")

    def test_its_sub_items_go_with_it_and_the_agent_and_the_user_are_told(self):
        self.start("Billing\n  - [ ] Fetch\n    - [ ] Retry\n  - [ ] Store", "Manual")
        refeed = self.claude.stop(ASIDE).refeed
        self.assertEqual(refeed.task, "Manual")
        self.assertRegex(refeed, "Set aside so far: Billing.*relies on those")
        self.assertRegex(self.ralph("status").out, r"Needs: +Billing\s+the billing key")
        self.assertRegex(self.ralph("cancel").out, r"Needs: +Billing\s+the billing key")

    def test_a_sub_item_goes_alone(self):
        self.start("Billing\n  - [ ] Fetch\n  - [ ] Store")
        self.tick("Billing")
        self.claude.stop()
        self.assertEqual(self.claude.stop(ASIDE).refeed.task, "Store")

    def test_a_note_in_the_title_does_not_bring_it_back(self):
        for noted in ("Import billing (needs a key)", "BLOCKED: ~~Import billing~~"):
            for turns_before in (0, 1):
                self.start("Import billing", "Manual", "Release")
                for _ in range(turns_before):
                    self.claude.stop(ASIDE)
                self.plan(noted, "Manual", "Release")
                answer = self.claude.stop("On." if turns_before else ASIDE)
                self.assertEqual(answer.refeed.task, "Manual")
                self.assert_loop(set_aside=[{"task": noted, "reason": "the billing key"}])

    def test_ticking_it_finishes_it(self):
        self.start("Billing", "Manual")
        self.claude.stop(ASIDE)
        self.write("plan.md", "- [x] Billing\n- [x] Manual")
        self.assert_stops(self.claude.stop(DONE), "completed", set_aside=[])

    def test_the_natural_words_before_the_tag_do_not_put_it_off(self):
        for lead, counts in (
            ("I can't complete this task yet:", True),
            ("I'll set this aside for later:", True),
            ("Until I have the key, the export format is unknown:", True),
            ("If I get stuck, I will write:", False),
        ):
            for tag in ("set-aside", "blocked"):
                self.start("Billing")
                answer = self.claude.stop(f"{lead}\n<{tag}>a key</{tag}>")
                self.assertEqual(answer.refeed is None, counts, lead)

    def test_it_is_the_given_task_that_is_set_aside_and_not_the_next(self):
        self.start("Dates", "Billing")
        self.tick("Dates")
        self.assertEqual(self.claude.stop(ASIDE).refeed.task, "Billing")

    def test_a_promise_is_not_accepted_while_one_is_open(self):
        self.start("Billing")
        self.assert_stops(self.claude.stop(f"{ASIDE}\n{DONE}"), "blocked")
        self.assertNotIn("did not count", self.claude.start("--resume").context)

    def test_many_in_a_row_are_no_stall_and_each_need_is_shown(self):
        self.start(*"ABCDEFG", options="--stall-limit 1")
        for number in range(7):
            answer = self.claude.stop(f"<set-aside>key {number}</set-aside>")
        for text in (answer.notice, self.ralph("status").out):
            self.assertEqual(re.findall(r"[A-G]\s+\(?key (\d)", text), list("0123456"))

    def test_a_mention_sets_nothing_aside_and_blocked_still_ends_the_loop(self):
        self.start("Billing", "Manual")
        refeed = self.claude.stop("I will not use <set-aside>a key</set-aside> yet.").refeed
        self.assertRegex(refeed, "(?s)next one: Billing.*did not count")
        self.assert_stops(self.claude.stop("<blocked>a key</blocked>"), "blocked", set_aside=[])

    def test_steering_brings_it_back_and_a_plain_continue_does_not(self):
        self.start("Billing", "Manual")
        self.claude.stop(ASIDE)
        self.claude.escape()
        self.assertEqual(self.claude.say("continue").context.task, "Manual")
        self.ralph("setup", "--resume", "--max-iterations", "9")
        self.assertEqual(self.claude.stop().refeed.task, "Manual")
        self.ralph("setup", "--resume", "The key is in .env")
        self.assertEqual(self.claude.stop().refeed.task, "Billing")
