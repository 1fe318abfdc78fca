# Every target does its own set-up, under .venvs/. `make help` lists them.

PYTHON = python3
SGLANG =
MODEL =
OUT =
PORT = 30000
ARGS =
BASELINE =
ONTO = latest
REPORT = rebase-report.md

DEV = $(PYTHON) scripts/dev.py --sglang "$(SGLANG)"
CPU_TESTS = pytest -n 2 --dist loadfile

.DEFAULT_GOAL = help
.PHONY: help serve draft test test-short test-all test-gpu test-gpu-8b soak bench lint ci rebase adopt lock

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-12s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo "SGLANG=<release> picks one of:" $$($(DEV) releases)
	@echo "ARGS goes to the server, pytest, the soak, the benchmark or scale-seq."

serve: ## [MODEL=] [PORT=30000] Serve a model, by default the demo, on the GPU or else the CPU
	@exec $(DEV) serve --model "$(MODEL)" --port "$(PORT)" -- $(ARGS)

draft: ## [MODEL=] OUT=DIR Train a draft for a model, by default the demo
	@exec $(DEV) draft --model "$(MODEL)" --out "$(OUT)" -- $(ARGS)

test: ## Run the tests that need no GPU, but for the slow ones
	@$(DEV) run cpu -- $(CPU_TESTS) -m "not slow and not gpu and not gpu_8b" $(ARGS)

test-short: ## Run the short set on real servers: chunks, pages, reuse and retraction
	@$(DEV) run cpu -- $(CPU_TESTS) -m short $(ARGS)

# For CI. Two releases side by side beat two workers on one, each of which would import sglang.
short-on-%:
	@echo "::: The short set on $*"
	@$(MAKE) --no-print-directory test-short SGLANG=$* ARGS="-n 0"

test-all: ## Run all tests that need no GPU
	@$(DEV) run cpu --slow -- $(CPU_TESTS) -m "not gpu and not gpu_8b" $(ARGS)

test-gpu: ## Run the GPU tests on tiny models
	@$(DEV) run gpu -- pytest -m gpu $(ARGS)

test-gpu-8b: ## Run the GPU tests on the 8B shape
	@$(DEV) run gpu -- pytest -m gpu_8b $(ARGS)

soak: ## Keep a server under mixed load and check it
	@PYTHONPATH="$(CURDIR)/tests" $(DEV) run auto -- python -m support.soak $(ARGS)

bench: ## [BASELINE='launch command'] Benchmark the 8B shape on the GPU
	@$(DEV) run gpu -- python -m benchmarks run $${BASELINE:+--baseline "$$BASELINE"} $(ARGS)

lint: ## Run ruff and mypy on our code
	@$(DEV) run cpu -- python -m devtools.lint

ci: ## Run what CI runs: lint and test on the oldest and newest release, test-short between
	@bash .ci/run

rebase: ## [ONTO=latest] [REPORT=rebase-report.md] Try the stack on another sglang release
	@$(DEV) scale-seq -- rebase --onto "$(ONTO)" --markdown "$(REPORT)" $(ARGS)

adopt: ## [ONTO=latest] [REPORT=rebase-report.md] Rebase, lock and test a release, then add it
	@$(DEV) adopt -- --onto "$(ONTO)" --report "$(REPORT)" $(ARGS)

lock: ## Resolve the exact pins under requirements/ again
	@$(DEV) lock
