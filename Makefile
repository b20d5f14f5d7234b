PYTHON ?= python3
# Relative, because make cannot take a space in a target's path.
TOOLS := .tools
CONDA := micromamba create -q -y -c conda-forge -p

.PHONY: test demo lint test-hosts test-windows test-pythons bench plugin dist

test:
	$(PYTHON) tests/run.py

demo:
	@$(PYTHON) -m tests.demo

lint: $(TOOLS)/lint/bin/mypy
	$(TOOLS)/lint/bin/ruff check .
	$(TOOLS)/lint/bin/ruff format --check .
	$(TOOLS)/lint/bin/mypy --strict ralph.py
	$(TOOLS)/lint/bin/mypy --strict --platform win32 ralph.py

test-hosts: $(TOOLS)/hosts/node_modules/.bin/codex $(TOOLS)/cursor/node_modules $(TOOLS)/powershell/bin/pwsh
	$(PYTHON) tests/run.py tests/hosts

test-windows: $(TOOLS)/windows/python.exe $(TOOLS)/powershell/bin/pwsh
	PATH="$$PWD/$(TOOLS)/powershell/powershell:$$PATH" $(PYTHON) tests/run.py tests.install.test_launchers tests.night.test_script
	export WINEPREFIX="$$PWD/$(TOOLS)/wine" WINEDEBUG=-all; \
	timeout --verbose 1h bash -o pipefail -c 'wine $< tests/run.py < /dev/null 2>&1 | cat'

test-pythons: $(TOOLS)/python3.9/bin/python $(TOOLS)/python3.15/bin/python
	for python in $^; do $$python tests/run.py || exit 1; done

bench:
	$(PYTHON) -m tests.bench

plugin:
	$(PYTHON) plugin/build.py

dist:
	$(PYTHON) plugin/build.py dist

$(TOOLS)/lint/bin/mypy:
	$(PYTHON) -m venv $(TOOLS)/lint && $(TOOLS)/lint/bin/pip install -q ruff==0.17.8 mypy==2.5.0

$(TOOLS)/hosts/node_modules/.bin/codex:
	npm install --prefix $(TOOLS)/hosts @anthropic-ai/claude-code@2.1.358 \
	  @google/gemini-cli@0.72.0 @openai/codex@0.177.3 @github/copilot@1.0.102

$(TOOLS)/cursor/node_modules: | $(TOOLS)/node22/bin/node
	PATH="$$PWD/$(TOOLS)/node22/bin:$$PATH" npm install --prefix $(TOOLS)/cursor --ignore-scripts @cursor/sdk@1.5.3

$(TOOLS)/node22/bin/node:
	$(CONDA) "$$PWD/$(TOOLS)/node22" nodejs=22

$(TOOLS)/windows/python.exe:
	$(CONDA) "$$PWD/$(TOOLS)/windows" --platform win-64 python=3.11

$(TOOLS)/powershell/bin/pwsh:
	$(CONDA) "$$PWD/$(TOOLS)/powershell" powershell

$(TOOLS)/python%/bin/python:
	$(CONDA) "$$PWD/$(TOOLS)/python$*" python=$*
