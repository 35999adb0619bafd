# `make help` lists the targets.
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
NS4AR := $(BIN)/ns4ar
INSTALLED := .venv/installed
SERVERS := .venv-servers
UV := .venv-uv/bin/uv
NS4AR_DATA_DIR ?= data
export NS4AR_DATA_DIR

ENCODER ?= lightgcn
SAMPLER ?= ns4ar
RUNS ?= runs
FLAGS ?=

SAMPLERS := ns4ar uniform popularity popularity_per_user in_batch full dns dns_mn mcns srns simns \
	recns mixgcf ahns dens
STUDIES := table2 table3 five-regions ablation similarities selection choice-of-n sampler-loss
DATA_DIRECTORIES := $(notdir $(patsubst %/.,%,$(wildcard $(NS4AR_DATA_DIR)/*/.)))
TASKS := help setup servers demo test test-all lint paper bench accuracy scaling results \
	draw-cost tensorboard
DATA_SETS := $(filter-out $(TASKS) $(SAMPLERS) $(STUDIES),\
	$(sort zhihu alibaba gowalla yelp2018 amazon-tools kuairand simulated $(DATA_DIRECTORIES)))

.PHONY: $(TASKS) $(SAMPLERS) $(STUDIES) $(DATA_SETS)
train = $(NS4AR) train --data='$(1)' --encoder='$(ENCODER)' --sampler='$(2)' \
	--out='$(or $(OUT),$(RUNS)/$(notdir $(1:/=))-$(ENCODER)-$(2))' --resume $(FLAGS)

help:
	@echo "make setup          install into .venv (every target does so when needed)"
	@echo "make demo           train on a simulated log and recommend"
	@echo "make test           run the tests; make lint runs ruff and mypy"
	@echo "make test-all       install PostgreSQL and MinIO (make servers), so that no test of them skips"
	@echo "make paper          compare the paper's NS4AR with RecNS, MCNS, DNS and SimNS; takes DATA= and OUT="
	@echo "make DATA_SET       train on it; takes ENCODER=, SAMPLER=, OUT= and FLAGS="
	@echo "                      $(DATA_SETS)"
	@echo "make SAMPLER        train with it, on DATA= (default zhihu)"
	@echo "                      $(SAMPLERS)"
	@echo "make STUDY          a study of the paper, on DATA=a,b (default zhihu,alibaba)"
	@echo "                      $(STUDIES)"
	@echo "make draw-cost      time a draw of negatives against the number of candidates"
	@echo "make results        the comparisons of docs/results.md"
	@echo "make accuracy       the checks of docs/accuracy.md"
	@echo "make bench          time training and ranking beside PyTorch Geometric, implicit and SASRec"
	@echo "make scaling        measure time and memory on logs of up to 101 million rows"
	@echo "make tensorboard    watch the runs in $(RUNS)/"

setup: $(INSTALLED)

# Runs the interpreter, because a version manager may have a shim for one that is not installed.
is_required_python = $(filter $(PYTHON_VERSION),\
	$(shell $(1) -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null))

# Rebuild .venv if it is missing, lacks pip or has another Python version.
ifeq ($(and $(wildcard $(BIN)/pip),$(call is_required_python,$(BIN)/python)),)
.PHONY: $(BIN)/pip
PYTHON ?= $(firstword $(foreach name,python$(PYTHON_VERSION) python3,\
	$(if $(call is_required_python,$(name)),$(name))))
ifeq ($(PYTHON),)
$(BIN)/pip: $(UV)
	$(UV) venv --clear --seed --python $(PYTHON_VERSION) .venv
else
$(BIN)/pip:
	$(if $(call is_required_python,$(PYTHON)),,$(error $(PYTHON) is not Python $(PYTHON_VERSION)))
	$(PYTHON) -m venv --clear .venv
endif
endif

# Inside the clone, pyenv's python3 follows .python-version, and fails if that version is missing.
$(UV):
	cd / && python3 -m venv --clear '$(CURDIR)/.venv-uv'
	.venv-uv/bin/pip install --quiet uv

# INSTALLER=uv is much faster, but ignores pip's configuration and compiles no bytecode.
INSTALLER ?= pip
INSTALL_pip = $(BIN)/pip install
INSTALL_uv = $(UV) pip install --python $(BIN)/python
$(INSTALLED): $(BIN)/pip setup.cfg pyproject.toml | $(if $(filter uv,$(INSTALLER)),$(UV))
	PYTHONWARNINGS='ignore:Editable installation' $(INSTALL_$(INSTALLER)) --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	@echo "Training on a simulated impression log."
	$(NS4AR) train --data=simulated --out='$(RUNS)/demo' --overwrite
	$(NS4AR) recommend --run='$(RUNS)/demo' --users=u0,u1 --k=5

# The tests start these servers themselves.
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
$(SERVERS)/installed:
	$(if $(CONDA),,$(error Installing PostgreSQL and MinIO needs micromamba, mamba or conda))
	rm -rf '$(SERVERS)'
	'$(CONDA)' create --yes --quiet --prefix '$(CURDIR)/$(SERVERS)' \
		--override-channels --channel conda-forge postgresql minio-server
	touch $@

servers: $(SERVERS)/installed

test-all: servers
test test-all: $(INSTALLED)
	$(BIN)/pytest --quiet --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(DATA_SETS): $(INSTALLED)
	$(call train,$@,$(SAMPLER))

$(SAMPLERS): $(INSTALLED)
	$(call train,$(or $(DATA),zhihu),$@)

# The NetworkX engine is slow, so the default log is smaller than --data=simulated.
SMALL_LOG = $(RUNS)/simulated-small.csv
WRITE_SMALL_LOG = mkdir -p '$(RUNS)' && $(BIN)/python -c 'import ns4ar_tf; \
	print(ns4ar_tf.simulate(600, 500, 20).to_frame().to_csv(index=False), end="")' > '$(SMALL_LOG)'
paper: $(INSTALLED)
	$(if $(DATA),,$(WRITE_SMALL_LOG))
	$(NS4AR) compare --config=experiments/paper.json --data='$(or $(DATA),$(SMALL_LOG))' \
		--out='$(or $(OUT),$(RUNS)/paper)' $(FLAGS)

$(STUDIES): $(INSTALLED)
	$(NS4AR) compare --config=experiments/$@.json --out='$(or $(OUT),$(RUNS)/$@)' \
		$(if $(DATA),--data='$(DATA)') $(FLAGS)

results: $(INSTALLED)
	$(BIN)/python -m experiments.publish --runs='$(RUNS)' $(FLAGS)

draw-cost: $(INSTALLED)
	$(BIN)/python -m experiments.draw_cost $(if $(DATA),--data='$(DATA)') $(FLAGS)

# The peers are installed in a separate directory, so they never become dependencies.
PEERS ?= .venv/peers
$(PEERS)/torch_geometric: experiments/peers.txt | $(INSTALLED)
	$(BIN)/pip install --quiet --upgrade --target '$(PEERS)' --requirement $<
	touch $@

# RecTools requires Python 3.13 or earlier, so it has a separate environment.
RECTOOLS ?= .venv/rectools
$(RECTOOLS)/installed: experiments/peers.txt | $(INSTALLED) $(UV)
	$(UV) venv --clear --python 3.13 '$(RECTOOLS)'
	$(UV) pip install --quiet --python '$(RECTOOLS)/bin/python' --constraint $< 'rectools[torch]>=0.19'
	touch $@

bench: $(INSTALLED) $(PEERS)/torch_geometric $(RECTOOLS)/installed
	$(BIN)/python -m experiments.bench --peers='$(PEERS)' --sasrec='$(RECTOOLS)/bin/python' $(FLAGS)

accuracy: $(INSTALLED) $(PEERS)/torch_geometric
	$(BIN)/python -m experiments.accuracy --work='$(RUNS)/accuracy' $(FLAGS)
	PYTHONPATH='$(PEERS)' $(BIN)/python -m experiments.shop_logs '$(RUNS)/shop-logs'
	$(BIN)/python -m experiments.related_items --work='$(RUNS)/related-items'
	$(BIN)/python -m experiments.recommend_users '$(RUNS)/recommend-users'

scaling: $(INSTALLED)
	$(BIN)/python -m experiments.scaling $(FLAGS)

tensorboard: $(INSTALLED)
	TF_CPP_MIN_LOG_LEVEL=3 TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/tensorboard --logdir='$(RUNS)'
