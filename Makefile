# diffusers needs Python 3.11, and the bundled Triton at most 3.12.
PYTHON ?= $(shell for name in python3 python3.12 python3.11; do \
	$$name -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 13))' 2>/dev/null && echo $$name && break; done)
PYTHON312 ?= python3.12
BIN := .venv/bin
UV := $(BIN)/uv --quiet
INSTALL := $(UV) pip install --python $(BIN)/python --compile-bytecode --no-deps
LOCK := $(UV) pip compile --python-version 3.11 --python-platform x86_64-manylinux_2_35 --no-annotate \
	--custom-compile-command 'make lock'
TWO_WORKERS := -n 2 --dist loadgroup --no-loadscope-reorder
REFERENCES := .venv/qwen-tts/installed .venv/quantisers/installed .venv/voices/installed
URL ?= localhost:8001
MODELS ?= chat speech

.PHONY: install lock demo test test-slow test-newest test-agents test-open-webui test-browser test-deploy test-install soak lint perf bench bench-whisper bench-transcripts

install: .venv/installed

.venv/installed: pyproject.toml requirements/dev.lock
	@test -n "$(PYTHON)" || { echo "Python 3.11 or 3.12 is needed: set PYTHON to one" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep -o '^uv==[^ ]*' requirements/dev.lock)"
	$(INSTALL) --requirements requirements/dev.lock
	$(INSTALL) --no-build-isolation --editable .
	touch $@

# After a change to the dependencies. Versions stay as they are, unless OPTIONS=--upgrade.
lock: | .venv/installed
	$(LOCK) $(OPTIONS) pyproject.toml --extra all --extra dev --output-file requirements/dev.lock
	$(LOCK) $(OPTIONS) requirements/qwen-tts.in --output-file requirements/qwen-tts.lock

$(BIN)/perf_analyzer: | .venv/installed
	$(BIN)/python -m tools.perf_analyzer.install

# The makers' Qwen3-TTS package, which the tests compare with. It needs an older transformers, so it is kept apart.
.venv/qwen-tts/installed: requirements/qwen-tts.lock | .venv/installed
	rm -rf $(@D)
	$(INSTALL) --target $(@D) --requirements $< qwen-tts==0.1.1
	touch $@

# Only Python files of these are run, so AutoGPTQ's wheel for 3.11 serves 3.12 too.
.venv/quantisers/installed: requirements/quantisers.txt | .venv/installed
	rm -rf $(@D)
	$(INSTALL) --python-version 3.11 --target $(@D) --requirements $<
	touch $@

.venv/voices/installed: requirements/voices.txt | .venv/installed
	rm -rf $(@D)
	$(INSTALL) --target $(@D) --requirements $<
	touch $@

demo: install
	$(BIN)/python -m tools.demo

test: install $(BIN)/perf_analyzer $(REFERENCES)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(TWO_WORKERS)

test-slow: install $(REFERENCES)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(TWO_WORKERS) -m slow

# What pip gives a user of Python 3.12 today, without the lock. It takes another 7 GB.
NEWEST := .venv/newest
test-newest: install .venv/qwen-tts/installed
	$(PYTHON312) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --editable '.[all,dev]'
	$(UV) pip install --python $(NEWEST)/bin/python --no-deps --target $(NEWEST)/qwen-tts \
		--requirements requirements/qwen-tts.lock qwen-tts==0.1.1
	OMP_NUM_THREADS=1 $(NEWEST)/bin/pytest -q $(TWO_WORKERS) tests/media tests/gateway

# The agent frameworks pin their own packages, so they are kept apart.
.venv/agents/installed: Makefile | .venv/installed
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'pipecat-ai[openai]==1.15.0' livekit-agents==1.8.10 livekit-plugins-openai==1.8.9 \
		langchain-openai==1.8.11 'openai-agents[voice]==0.30.0'
	touch $@

test-agents: install .venv/agents/installed
	$(BIN)/pytest -q -m clients tests/gateway/test_agents.py tests/gateway/test_apps.py -k 'not open_webui'

# Open WebUI, without the packages for models of its own. It needs Python 3.11 or 3.12.
.venv/open-webui/installed: | .venv/installed
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps open-webui==0.12.4
	sed -n 's/^Requires-Dist: //p' $(@D)/lib/*/site-packages/open_webui-*/METADATA \
		| grep -vE 'extra ==|^(accelerate|chromadb|faster-whisper|onnx|opencv|pandas|pyarrow|rapidocr|sentence-|transformers)' \
		> $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --no-warn-conflicts typer --requirement $(@D)/requirements.txt
	touch $@

test-open-webui: install .venv/open-webui/installed
	$(BIN)/pytest -q -m clients tests/gateway/test_apps.py -k open_webui

# Needs Chromium on PATH.
test-browser: install
	$(BIN)/pytest -q -m clients tests/playground

# Needs helm, trivy and docker-compose on PATH.
test-deploy: install
	$(BIN)/pytest -q -m deploy tests/launch/test_manifests.py

# The wheel, and the last commit, each in a new environment of 7 GB.
test-install: install
	$(BIN)/pytest -q -m install tests/launch/test_packaging.py

soak: install
	$(BIN)/pytest -q -s -m soak

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Against a running server. For one that draws, MODELS=image.
perf: $(BIN)/perf_analyzer
	for model in $(MODELS); do \
		$(BIN)/perf_analyzer -m $$model -u $(URL) -i grpc --async --streaming \
			--input-data tools/perf_analyzer/$$model.json --concurrency-range 4 --request-count 16 || exit; \
	done

# Needs no network: it uses .venv if there is one, and otherwise the python3 on PATH.
bench:
	$(firstword $(wildcard $(BIN)/python) python3) -m tools.bench $(CASE)

# faster-whisper is kept apart, and runs without torch. Its converter needs torch, so that runs in our environment.
.venv/faster-whisper/installed: | .venv/installed
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet faster-whisper==1.2.1 ctranslate2==4.9.4
	$(BIN)/pip install --quiet --target $(@D)/converter --upgrade --no-deps ctranslate2==4.9.4
	PYTHONPATH=$(@D)/converter $(BIN)/python -m ctranslate2.converters.transformers --model openai/whisper-base \
		--copy_files tokenizer.json preprocessor_config.json --output_dir $(@D)/whisper-base --force
	touch $@

# On the CPU, with trained weights. For a short run, OPTIONS='--clips 2 --rounds 1 --seconds 40'.
bench-whisper: install .venv/faster-whisper/installed
	$(BIN)/python -m tools.bench.whisper $(OPTIONS)

# The same, for how right a meeting's transcript is. For a short run, OPTIONS='--seconds 60 --repeats 0'.
bench-transcripts: install .venv/faster-whisper/installed
	$(BIN)/python -m tools.bench.transcripts $(OPTIONS)
