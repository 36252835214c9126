PYTHON ?= python3
ARCHS ?= sm90
UV := .venv-uv/bin/uv
NEWEST := .venv/bin
OLDEST := .venv-oldest/bin
PYTEST := -m pytest -q
REPORTS := build/reports
WORKERS := -n auto --maxprocesses 12 --dist worksteal
ALL_MODELS := --all-models tests/integrations/test_patch_sweep.py tests/integrations/test_patch_forms.py \
	tests/integrations/test_patch_generation_sweep.py

unexport PYTHONDONTWRITEBYTECODE
test-%: export JG_CACHE_DIR ?= $(CURDIR)/build/cache
# The workers fill the cores already.
test-%: export OMP_NUM_THREADS ?= 1

.PHONY: demo test lint test-newest test-oldest test-gpu test-models bench release
.NOTPARALLEL:

demo: .venv/ready
	$(NEWEST)/jg demo

test: lint test-newest test-oldest
	@$(NEWEST)/python tests/summary.py $(REPORTS)

lint: .venv/ready
	$(NEWEST)/ruff check .
	$(NEWEST)/ruff format --check .
	$(NEWEST)/mypy

# Triton chooses between its compiler and its interpreter on import, so each needs a run of its own.
test-newest: .venv/ready
	$(NEWEST)/python $(PYTEST) $(WORKERS) --junit-xml $(REPORTS)/newest.xml -m "not large"
	$(NEWEST)/python $(PYTEST) --junit-xml $(REPORTS)/newest-large.xml -m large
	TRITON_INTERPRET=1 $(NEWEST)/python $(PYTEST) $(WORKERS) --junit-xml $(REPORTS)/newest-interpreter.xml -m kernels

# The kernels' evidence is from the oldest Triton, so its interpreter gets the random calls and what involves torch.
test-oldest: .venv-oldest/ready
	$(OLDEST)/python $(PYTEST) $(WORKERS) --junit-xml $(REPORTS)/oldest.xml -m "not large and not slow" \
		--ignore tests/agent --ignore tests/bench
	TRITON_INTERPRET=1 $(OLDEST)/python $(PYTEST) $(WORKERS) --junit-xml $(REPORTS)/oldest-interpreter.xml \
		-m "kernels and not slow" \
		$(patsubst %,tests/ops/test_%.py,properties adamw muon) $(patsubst %,tests/runtime/test_%.py,autograd dispatch) \
		tests/integrations/test_override.py

# Every model in transformers' auto mappings, patched, on its oldest and its newest supported version.
test-models: .venv/ready .venv-oldest/ready
	$(NEWEST)/python $(PYTEST) $(WORKERS) $(ALL_MODELS) --family-table docs/families.md
	$(OLDEST)/python $(PYTEST) $(WORKERS) $(ALL_MODELS)

# For a GPU node with no network: it installs nothing, and needs torch, pytest and pytest-xdist in $(PYTHON).
test-gpu:
	$(PYTHON) $(PYTEST) $(WORKERS) -m "(gpu or kernels) and not large"
	$(PYTHON) $(PYTEST) -m large

bench: .venv/ready
	$(NEWEST)/python -m bench

# A wheel that carries the common variants, compiled ahead of time.
release: .venv/ready
	rm -rf justgoal_kernels/prebuilt build/lib
	JG_CACHE_DIR=justgoal_kernels/prebuilt $(NEWEST)/jg precompile $(addprefix --arch ,$(ARCHS))
	$(NEWEST)/python -m build --wheel
	rm -rf justgoal_kernels/prebuilt build/lib

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

.venv/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python .venv-uv/bin/python .venv
	$(UV) pip install --python .venv "torch==2.16.*" --editable ".[dev]"
	touch $@

# Triton 3.6's interpreter fails on loops with a run-time bound under NumPy 2.4.
.venv-oldest/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python .venv-uv/bin/python .venv-oldest
	$(UV) pip install --python .venv-oldest "torch==2.11.*" "numpy<2.4" "transformers==5.17.*" \
		ninja pytest pytest-xdist --editable .
	touch $@
