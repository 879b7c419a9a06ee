PYTHON ?= python3
KILLS ?= $(if $(MODE),60,500)
SEED ?= 1
BIN := .venv/bin
PROTO_BASELINE := tests/baseline/proto.binpb
UV := $(shell command -v uv 2>/dev/null)
INSTALL = $(if $(UV),$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python,$(BIN)/python -m pip install --quiet)

.PHONY: baseline docs install run serve test test-slow torture lint format proto bench

install: .venv/.local .venv/.lancedb .venv/.test .venv/.lint

# Chat with an agent of this folder. The conversation goes on from one run to the next.
run: .venv/.local .venv/.data
	@$(BIN)/treadle chat --serve --session first-chat

serve: .venv/.local .venv/.data
	@exec $(BIN)/treadle serve

test: .venv/.test
	@$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 3 --dist worksteal

test-slow: .venv/.test .venv/.local .venv/.lancedb
	$(BIN)/pytest -q -m slow -n 2 --dist loadfile
	$(BIN)/pytest -q --postgres -n 3 --dist worksteal --ignore-glob='tests/test_wire*' --ignore-glob='tests/test_vendor*' --ignore=tests/test_docs.py

# kill -9 at random moments under load: make torture KILLS=50 SEED=7
# With MODE=replicas: three on PostgreSQL, with pauses and restarts of the database too.
torture: .venv/.test
	$(BIN)/python tests/torture$(if $(MODE),_$(MODE)).py --kills $(KILLS) --seed $(SEED)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against $(PROTO_BASELINE)
	@$(BIN)/buf build proto --exclude-source-info --output - | $(BIN)/buf breaking $(PROTO_BASELINE) --against - \
		|| { echo 'proto/ has additions. Record them with: make baseline'; exit 1; }
	$(BIN)/python proto/generate.py --check

format: .venv/.lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

proto: .venv/.lint
	$(BIN)/python proto/generate.py

docs: .venv/.test
	$(BIN)/python docs/generate.py

# Records the public names and the wire as they are now, and a store if its format is new.
baseline: .venv/.test .venv/.lint
	$(BIN)/buf breaking proto --against $(PROTO_BASELINE)
	$(BIN)/buf build proto --exclude-source-info --output $(PROTO_BASELINE)
	$(BIN)/python tests/surface.py
	$(BIN)/python tests/stored_database.py

PEERS := $(addprefix .venv-peer/,pydantic_ai openai_agents langgraph agno)
NEEDED_PEERS := $(if $(filter comparison,$(or $(ONLY),comparison)),$(PEERS))

# All benchmarks but the soak, or some: make bench ONLY=reload. QUICK=1 only tries them out.
bench: .venv/.bench .venv/.test .venv/.local $(NEEDED_PEERS:=/.installed)
	@$(BIN)/python -m bench $(if $(QUICK),--quick) $(ONLY)

# Each peer has its own virtualenv, so that none can change another's packages or slow its start.
.venv-peer/%/.installed: BIN = $(@D)/bin
.venv-peer/%/.installed: bench/harness/peers/%.txt bench/harness/peers/common.txt | .venv-peer/%/bin/python
	@echo "Installing $* into $(@D)" >&2
	@$(INSTALL) $(addprefix --requirement ,$^)
	@touch $@

$(BIN)/python $(PEERS:=/bin/python):
	@$(PYTHON) -c 'import sys; sys.exit("Treadle needs Python 3.11 or later. Try: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	@$(if $(UV),$(UV) venv --quiet --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(@:/bin/python=),$(PYTHON) -m venv $(@:/bin/python=))

# One stamp for each extra of pyproject.toml, so that a target installs only what it needs.
.venv/.%: pyproject.toml | $(BIN)/python
	@echo "Installing Treadle with its '$*' extra into .venv" >&2
	@$(INSTALL) --editable '.[$*]'
	@touch $@
