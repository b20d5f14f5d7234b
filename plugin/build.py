"""Write the hosts' plugin files from their one source, ralph.py.

python plugin/build.py        refreshes the generated files in the repository
python plugin/build.py dist   builds the Gemini extension and its archive in dist/
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import ralph  # noqa: E402

RELEASE = "plugin/release.json"
ABOUT = {
    "name": "ralph",
    "version": ralph.__version__,
    "description": "Keeps the agent on one prompt until it is really done, within limits.",
}
AUTHOR = {"name": "The Ralph authors"}
PLUGIN = {**ABOUT, "author": AUTHOR, "license": "Apache-2.0"}
MANIFESTS = {
    ".claude-plugin/marketplace.json": {
        "name": "ralph",
        "owner": AUTHOR,
        "description": ABOUT["description"],
        "plugins": [{"name": "ralph", "source": "./", "description": ABOUT["description"]}],
    },
    ".claude-plugin/plugin.json": {
        **PLUGIN,
        "commands": "./plugin/claude/commands",
        "hooks": "./plugin/claude/hooks/hooks.json",
    },
    ".codex-plugin/plugin.json": {
        **PLUGIN,
        "skills": "./plugin/codex/skills",
        "hooks": "./plugin/codex/hooks/hooks.json",
    },
    ".cursor-plugin/plugin.json": {
        **PLUGIN,
        "skills": "./plugin/cursor/skills",
        "hooks": "./plugin/cursor/hooks/hooks.json",
    },
    "plugin/gemini/gemini-extension.json": {**ABOUT, "contextFileName": "GEMINI.md"},
}


def release() -> dict[str, str]:
    """Return the script's version and its fingerprint."""
    text = ralph.SCRIPT.read_text("utf-8")
    return {"version": ralph.__version__, "sha256": hashlib.sha256(text.encode()).hexdigest()}


def check_version() -> None:
    """Refuse a changed script with an unchanged version, which no plugin update would fetch."""
    recorded, current = json.loads((ROOT / RELEASE).read_text("utf-8")), release()
    if recorded != current and recorded["version"] == current["version"]:
        sys.exit(f"ralph.py has changed since {current['version']}. Raise its __version__.")


def generated() -> dict[str, str]:
    """Return the text of each generated file, by its path in the repository."""
    documents, files = {**MANIFESTS, RELEASE: release()}, {}
    for name, host in ralph.HOSTS.items():
        hooks = ralph.merge_hooks(host.required_settings, host.hooks(host.plugin_script, python=""))
        documents[f"plugin/{name}/hooks/hooks.json"] = hooks
        for path, text in host.command_files(host.plugin_script, python="").items():
            files[f"plugin/{name}/{path.partition('/')[2]}"] = text
    return {**files, **{path: json.dumps(doc, indent=2) + "\n" for path, doc in documents.items()}}


def refresh() -> None:
    """Rewrite the generated files."""
    check_version()
    for name, text in generated().items():
        (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / name).write_bytes(text.encode())


def dist(folder: Path) -> None:
    """Build the Gemini extension, which needs a real ralph.py beside its manifest."""
    extension = folder / "gemini"
    shutil.rmtree(extension, ignore_errors=True)
    shutil.copytree(ROOT / "plugin/gemini", extension)
    for name in ("ralph.py", "LICENSE"):
        shutil.copy(ROOT / name, extension)
    shutil.make_archive(str(folder / "ralph-gemini"), "gztar", extension)


if __name__ == "__main__":
    if sys.argv[1:] == ["dist"]:
        dist(ROOT / "dist")
    else:
        refresh()
