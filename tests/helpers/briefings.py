"""What a text for the agent means. Tests of other things ask here, and so match no wording."""

import re


class Briefing(str):
    """A briefing, or a note that goes beside a tool call."""

    def part(self, pattern):
        found = re.search(pattern, self)
        return found[1] if found else None

    @property
    def task(self):
        """The title of the task that it gives."""
        return self.part("next one: (.*)")

    @property
    def is_audit(self):
        return "This iteration is an audit" in self

    @property
    def checks_first(self):
        return "before you change anything" in self

    @property
    def promise(self):
        """The tag that it asks for, if the agent may finish in this iteration."""
        return self.part(r"end with (<promise>.*?</promise>) on its own line")

    @property
    def refusal(self):
        """Why the last promise was not accepted, or nothing."""
        return self.part("not accepted: (.*)") or ""

    @property
    def held(self):
        """The files and the tasks that a promise is held for."""
        things = self.part(r"promise is held, because (.*)\.")
        lists = [thing.partition(": ")[2] for thing in things.split("; ")] if things else []
        return list(dict.fromkeys(name for names in lists for name in names.split(", ")))

    @property
    def orders_stop(self):
        return "no more tool calls" in self

    @property
    def wraps_up(self):
        return "asks you to wrap up" in self
