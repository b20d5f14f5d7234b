"""The tests that Claude Code, Gemini CLI and Codex CLI all run."""

from .budgets_and_dialogs import BudgetsAndDialogs
from .files import Files
from .fresh import Fresh
from .nights import Nights
from .plans import Plans
from .scenarios import Scenarios
from .several_loops import SeveralLoops
from .skipping import Skipping


class EveryCli(Scenarios, BudgetsAndDialogs, Files, Plans, Fresh, SeveralLoops, Skipping, Nights):
    pass
