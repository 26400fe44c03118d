PYTHON ?= python3
BIN := .venv/bin
PINNED := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt

.PHONY: demo test test-processors test-arm test-gpu lint

demo: .venv/installed
	$(BIN)/mirada chat -m HuggingFaceTB/SmolLM2-135M-Instruct --max-new-tokens 120 \
		"Why is the sky blue? Answer in a few sentences."

# Python must keep its bytecode, or every process that a test starts compiles PyTorch's source again.
# Files run in the order of their names. Ordered by number of tests, the slowest would run last and alone.
test: .venv/installed-for-tests
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
		$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
		-m "not other_processors"

# After a change to the kernels. These compile them again, for processors that this machine isn't.
test-processors: .venv/installed-for-tests
	$(BIN)/pytest -m other_processors tests/test_targets.py tests/test_gguf_kernels.py

# Each weight format on an emulated Arm processor.
test-arm: .venv/installed
	.ci/arm

test-gpu: .venv/installed-for-tests
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(BIN)/pytest tests/test_gpu.py

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PINNED) --editable .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(PINNED) --editable '.[test]'
	touch $@
