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
    def refusal(self):
        """Why the last promise was not accepted, or nothing."""
        return self.part("not accepted: (.*)") or ""

    @property
    def held(self):
        """The files and the tasks that a promise is held for."""
        lists = re.findall(r"must be put back[^:]*: (.*?)(?:[;.]$|; | \(|, unless)", self, re.M)
        return list(dict.fromkeys(name for names in lists for name in names.split(", ")))

    @property
    def orders_stop(self):
        return "no more tool calls" in self
