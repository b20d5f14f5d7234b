"""The promises that the repository makes about itself."""

import ast
import re
import runpy
import unittest

import ralph

from .support import REPO, SCRIPT

SOURCE = SCRIPT.read_text("utf-8")
NODES = list(ast.walk(ast.parse(SOURCE, feature_version=(3, 9))))


class Shape(unittest.TestCase):
    def test_only_the_allowed_modules_are_imported(self):
        imported = {a.name for node in NODES if isinstance(node, ast.Import) for a in node.names}
        imported |= {node.module for node in NODES if isinstance(node, ast.ImportFrom)}
        allowed = {"__future__", "argparse", "json", "re", "pathlib", "os", "sys", "time"}
        self.assertLessEqual(imported, allowed)

    def test_nothing_starts_a_process_or_runs_text(self):
        names = {node.id for node in NODES if isinstance(node, ast.Name)}
        self.assertFalse(names & {"eval", "exec", "compile", "__import__"})
        calls = re.findall(r"\bos\.(system|popen|fork|exec|spawn|posix_spawn|startfile)", SOURCE)
        self.assertEqual(calls, [])

    def test_each_section_uses_only_those_above_it(self):
        banners = [n for n, line in enumerate(SOURCE.split("\n")) if line.startswith("# =====")]
        section = lambda node: sum(banner < node.lineno for banner in banners)  # noqa: E731
        homes = {}
        for node in ast.parse(SOURCE).body:
            for target in getattr(node, "targets", [node]):
                homes.setdefault(getattr(target, "name", getattr(target, "id", "")), section(node))
        used = [node for node in NODES if isinstance(node, ast.Name)]
        self.assertEqual([n.id for n in used if homes.get(n.id, 0) > section(n)], [])

    def test_the_plugin_files_have_not_drifted(self):
        generated = runpy.run_path(str(REPO / "plugin/build.py"))["generated"]()
        for name, text in generated.items():
            self.assertEqual((REPO / name).read_text("utf-8"), text, "run `make plugin`")
        found = {p.relative_to(REPO).as_posix() for p in REPO.glob("plugin/*/**/*.*")}
        others = {name for name in found - set(generated) if "__pycache__" not in name}
        self.assertEqual(others, {"plugin/gemini/GEMINI.md"})

    def test_the_help_and_the_readme_name_every_option_and_status(self):
        readme = (REPO / "README.md").read_text("utf-8")
        for option in ralph.OPTION_NAMED:
            self.assertIn(option, ralph.usage(None))
            self.assertIn(f"`{option}", readme)
        for status in ralph.LIVE + ralph.ENDED:
            self.assertIn(f"`{status}`", readme)
