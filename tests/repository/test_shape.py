"""The promises that the repository makes about itself."""

import ast
import re
import runpy
import unittest

import ralph

from ..helpers.project import REPO, SCRIPT

SOURCE = SCRIPT.read_text("utf-8")
MODULES = {"argparse", "json", "re", "os", "sys", "time"}
NAMES_FROM_MODULES = {("__future__", "annotations"), ("pathlib", "Path")}
RUNS_TEXT = {"eval", "exec", "compile", "__import__", "__builtins__"}
STARTS_A_PROCESS = r"system|popen|fork.*|exec[lv].*|spawn.*|posix_spawn.*|startfile|modules"


def breaches(source):
    """Return what a source has that could import another module, start a process or run text."""
    nodes, found = list(ast.walk(ast.parse(source, feature_version=(3, 9)))), []
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Import):
            found += [a.name for a in node.names if a.asname or a.name not in MODULES]
        elif isinstance(node, ast.ImportFrom):
            found += [a.name for a in node.names if (node.module, a.name) not in NAMES_FROM_MODULES]
        elif isinstance(node, ast.Attribute) and re.fullmatch(STARTS_A_PROCESS, node.attr):
            found.append(node.attr)
        elif isinstance(node, ast.Name):
            passes_a_module_on = node.id in MODULES and node not in owners
            found += [node.id] if passes_a_module_on or node.id in RUNS_TEXT else []
    return found


class Shape(unittest.TestCase):
    def test_nothing_imports_another_module_starts_a_process_or_runs_text(self):
        self.assertEqual(breaches(SOURCE), [])

    def test_each_way_to_break_that_is_seen(self):
        for source in (
            "import socket",
            "from os import system",
            "from os import *",
            "import os as o",
            "os.path.os.popen('id')",
            "getattr(os, 'system')",
            "sys.modules['os']",
            "eval(text)",
        ):
            self.assertTrue(breaches(source), source)

    def test_no_test_module_is_imported_by_another(self):
        for path in REPO.glob("tests/**/*.py"):
            self.assertNotRegex(path.read_text("utf-8"), r"(?m)^(from|import) .*\btest_", path)

    def test_the_plugin_files_have_not_drifted(self):
        generated = runpy.run_path(str(REPO / "plugin/build.py"))["generated"]()
        for name, text in generated.items():
            self.assertEqual((REPO / name).read_text("utf-8"), text, "run `make plugin`")
        found = {p.relative_to(REPO).as_posix() for p in REPO.glob("plugin/*/**/*.*")}
        others = {name for name in found - set(generated) if "__pycache__" not in name}
        self.assertEqual(others, {"plugin/gemini/GEMINI.md"})

    def test_each_link_in_the_docs_leads_to_a_file_and_a_heading(self):
        for path in (REPO / "README.md", *REPO.glob("*/*.md")):
            for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", path.read_text("utf-8")):
                text = (path.parent / name if name else path).read_text("utf-8").lower()
                headings = re.findall("(?m)^#+ (.*)", re.sub("[',]", "", text))
                self.assertIn(anchor, ["", *(heading.replace(" ", "-") for heading in headings)])

    def test_the_help_and_the_readme_name_every_option_and_status(self):
        readme = (REPO / "README.md").read_text("utf-8")
        for option in ralph.OPTIONS:
            self.assertIn(option, ralph.usage(None))
            self.assertIn(f"`{option}", readme)
        for status in ralph.LIVE + ralph.ENDED:
            self.assertIn(f"`{status}`", readme)
