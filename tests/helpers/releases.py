"""The files that earlier releases wrote. Each release has one bundle in fixtures/."""

import functools
import json
import os
import time

from .players import Claude
from .project import STATE, TESTS, ProjectTest


@functools.cache
def bundle(release):
    """Return each file's text by its name. A link or an executable file is an object."""
    return json.loads((TESTS / f"fixtures/{release}.json").read_bytes())["files"]


def unpack(release, folder, target):
    """Write one folder of a bundle."""
    for name, entry in bundle(release).items():
        if not name.startswith(f"{folder}/"):
            continue
        path = target / name.removeprefix(f"{folder}/")
        entry = entry if isinstance(entry, dict) else {"text": entry}
        path.parent.mkdir(parents=True, exist_ok=True)
        if "link" in entry:
            path.symlink_to(entry["link"])
        else:
            path.write_bytes(entry["text"].encode())
            os.chmod(path, 0o755 if entry.get("executable") else 0o644)


class SavedLoopTest(ProjectTest):
    def open_state(self, release, name):
        """Open a project as a release left it. Return the loop's `status --json` and its chat."""
        self.new_project()
        place = self.root / (".ralph-loop" if release == "1.0.0" else STATE)
        unpack(release, f"states/{name}/ralph-loop", place)
        unpack(release, f"states/{name}/project", self.root)
        (state,) = place.glob("*.json")
        self.later(json.loads(state.read_bytes())["updated_at"] + 1 - time.time())
        chat = self.chat(Claude, "chat-1")
        chat.turn = "turn-1"
        chat.record()
        (loop,) = json.loads(bundle(release)[f"states/{name}/status.json"])["loops"]
        return loop, chat

    def each_state(self, *releases):
        """Open each project that these releases left. Give its name, its loop and its chat."""
        for release in releases:
            names = {name.split("/")[1] for name in bundle(release) if name.startswith("states/")}
            for name in sorted(names):
                yield name, *self.open_state(release, name)
