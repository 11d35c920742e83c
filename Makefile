MXNET ?= 1.9.1
RANKS ?= 2
# A version, as in `make test PYTHON=3.13`. Without one, make takes the machine's own Python.
PYTHON :=
VENV := .venv$(if $(filter 1.9.1,$(MXNET)),,-$(MXNET))$(if $(PYTHON),-py$(PYTHON))
BIN := $(VENV)/bin
# A Python that has torch and transformers. Unless you name one, `make gpt2` makes it.
TRANSFORMERS ?= .venv-transformers/bin/python
# horovodrun looks for mpirun and python on the PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: train test pytest test-jobs lint fuzz zoo bench gpt2 kills soak shared-folders slurm mpich openmpi5 toolkits cuda test-gpu old-python setup

train: setup
	$(BIN)/horovodrun -np $(RANKS) python examples/digits.py $(ARGS)

test: lint pytest

# One more worker than two cores, since the fault tests mostly wait.
pytest: setup
	$(BIN)/pytest --numprocesses 3 --dist loadgroup $(ARGS)

# Whole jobs: the examples, installations, restarts and several hosts.
test-jobs: setup
	$(BIN)/pytest --numprocesses 3 --dist loadgroup ci $(ARGS)

# CONTEXT=cpu gives each rank a CPU context of its own in place of a GPU.
test-gpu: setup
	TEST_CONTEXT=$(or $(CONTEXT),gpu) $(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: setup
	PYTHONPATH=tests $(BIN)/python -m fuzz --ranks $(RANKS) $(ARGS)

zoo: setup .venv-zoo/.ready
	PYTHONPATH=tests $(BIN)/python -m zoo --ranks $(RANKS) $(ARGS)

.venv-zoo/.ready: | old-python
	$(BIN)/python -m pip install --quiet --target $(@D) "numpy<1.24" pandas==1.5.3 \
		"opencv-python-headless<4.9" autocfg portalocker yacs
	$(BIN)/python -m pip install --quiet --target $(@D) --no-deps gluoncv==0.10.5.post0 gluonnlp==0.10.0
	touch $@

bench: setup
	PYTHONPATH=tests $(BIN)/python -m benchmarks.run $(ARGS)

gpt2: setup $(if $(filter file,$(origin TRANSFORMERS)),.venv-transformers/.ready)
	PYTHONPATH=tests $(BIN)/python scripts/gpt2.py $(TRANSFORMERS) $(ARGS)

kills: setup
	PYTHONPATH=tests $(BIN)/python scripts/kills.py $(ARGS)

soak: setup
	PYTHONPATH=tests $(BIN)/python scripts/soak.py $(ARGS)

shared-folders: setup
	$(BIN)/pytest -m by_hand tests/by_hand/test_shared_folders.py

slurm: setup
	PYTHONPATH=tests $(BIN)/python scripts/slurm.py

toolkits: setup .venv-toolkits/.ready
	TOOLKITS=$(CURDIR)/.venv-toolkits $(BIN)/pytest -m by_hand tests/by_hand/test_toolkits.py $(ARGS)

# Sockeye names another MXNet.
.venv-toolkits/.ready: | old-python
	$(BIN)/python -m pip install --quiet --target $(@D) "numpy<1.24" gluonts==0.13.9 pandas==1.5.3 \
		"pydantic==1.10.*" gluoncv==0.10.5.post0 "opencv-python<4.9" sacrebleu==1.4.14 \
		netCDF4 "tables<3.10"
	$(BIN)/python -m pip install --quiet --target $(@D) --no-deps sockeye==2.3.24
	touch $@

old-python: setup
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 12))' || \
		{ echo "The toolkits need NumPy 1.23, which ends at Python 3.11. Add PYTHON=3.11."; exit 1; }

cuda:
	sh scripts/cuda_build.sh .venv-cuda

mpich:
	sh scripts/other_stack.sh .venv-mpich python=3.9 mpich

openmpi5:
	sh scripts/other_stack.sh .venv-openmpi5 python=3.10 openmpi=5

.venv-transformers/.ready: | setup
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch transformers
	touch $@

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml setup.py $(wildcard $(addprefix kvstore_hvd/native/,*.h *.cc */*.c */*.cc))
	test -x $(BIN)/pip || { python=$$(sh scripts/find_python.sh $(PYTHON)) && "$$python" -m venv $(VENV); }
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/kvstore-hvd install --mxnet $(MXNET)
	touch $@
