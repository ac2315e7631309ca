# The Python package's wheel, and its tests.

# The package's build runs make too, and finds the programs here up to date. auditwheel then adds the
# shared libraries that they need, and names the oldest glibc on which they run. licences.sh adds
# those libraries' licences.
wheel: $(PROGRAMS) $(VENV)/bin/uv ## Build a wheel with moed, moed-load and their libraries
	$(PIP_INSTALL) auditwheel patchelf wheel
	rm -rf $(BUILD)/wheel $(BUILD)/moed-*.whl
	+MOED_BUILD=$(BUILD) $(VENV)/bin/uv build --quiet --wheel --out-dir $(BUILD)/wheel python
	PATH="$(abspath $(VENV))/bin:$$PATH" auditwheel repair --wheel-dir $(BUILD)/wheel/repaired \
	    $(BUILD)/wheel/*.whl 2>$(BUILD)/wheel/log || { cat $(BUILD)/wheel/log >&2; exit 1; }
	$(VENV)/bin/wheel unpack --dest $(BUILD)/wheel/files $(BUILD)/wheel/repaired/*.whl >/dev/null
	config/deploy/licences.sh $(BUILD)/wheel/files/*
	$(VENV)/bin/wheel pack --dest-dir $(BUILD) $(BUILD)/wheel/files/* >/dev/null
	echo "  wheel  $$(ls $(BUILD)/moed-*.whl)"

# The tests that need PyTorch or outside clients. ARGS go to pytest.

# NVIDIA's later wheels of perf_analyzer need glibc 2.38. This one needs no GPU, only the library.
PERF_ANALYZER := $(VENV)/perf_analyzer

$(PERF_ANALYZER)/bin/perf_analyzer: | $(VENV)/bin/uv
	$(PIP_INSTALL) --no-deps --target $(PERF_ANALYZER) tritonclient==2.51.0 nvidia-cuda-runtime-cu12

test-clients: $(PROGRAMS) $(PERF_ANALYZER)/bin/perf_analyzer ## Test the Python package, Triton's and KServe's clients and /openapi.json
	$(REQUIRE) libb64-0d openssl
	$(PIP_INSTALL) --upgrade-package transformers --upgrade-package huggingface_hub \
	    pytest torch transformers accelerate peft kserve 'tritonclient[http]' 'schemathesis==4.*'
	MOED=$(BUILD)/moed PERF_ANALYZER=$(abspath $(PERF_ANALYZER)) PYTHONPATH=$(CURDIR)/python \
	    $(VENV)/bin/pytest --quiet python/tests $(ARGS)

.PHONY: wheel test-clients
