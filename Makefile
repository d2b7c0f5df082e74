PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
# Torch's idle threads would otherwise spin on the cores that the other test processes need.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: test test-quick lint demo bench conformance test-oldest ffmpeg

test: .venv/dev ffmpeg
	$(PYTEST)

test-quick: .venv/dev ffmpeg
	$(PYTEST) -m "not slow"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

demo: .venv/dev
	$(BIN)/python benchmarks/demo.py

bench: .venv/bench ffmpeg
	$(BIN)/python benchmarks/run.py $(ARGS)

conformance: conformance-processors conformance-tokenization conformance-models conformance-templates conformance-reasoning

conformance-%: .venv/dev ffmpeg
	PYTHONPATH=tests $(BIN)/python -m conformance.$* $(ARGS)

# The floors of pyproject.toml are installed into a folder that goes in front of the environment's own packages.
# Ray's test takes a minute, and asks nothing of those two libraries that the others do not.
test-oldest: $(OLDEST)/done ffmpeg
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -p xdist.plugin -m "not newest" \
		--ignore tests/engines/test_ray.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/dev .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@

$(OLDEST)/done: .venv/dev
	rm -rf $(OLDEST)
	$(BIN)/python -m pip install --quiet --target $(OLDEST) $$(sed -nE 's/^ *"(datasets|transformers)>=(.*)",/\1==\2/p' pyproject.toml)
	touch $@

ffmpeg: .venv/dev
	@.ci/ffmpeg $(BIN)/python
