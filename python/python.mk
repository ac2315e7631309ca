# The tests that need PyTorch or outside clients. ARGS go to pytest.

# NVIDIA's later wheels of perf_analyzer need glibc 2.38. This one needs no GPU, only the library.
PERF_ANALYZER := $(VENV)/perf_analyzer

$(PERF_ANALYZER)/bin/perf_analyzer: | $(VENV)/bin/uv
	$(PIP_INSTALL) --no-deps --target $(PERF_ANALYZER) tritonclient==2.51.0 nvidia-cuda-runtime-cu12

test-clients: $(BUILD)/moed $(PERF_ANALYZER)/bin/perf_analyzer ## Test the Python package, Triton's and KServe's clients and /openapi.json
	$(REQUIRE) libb64-0d openssl
	$(PIP_INSTALL) --upgrade-package transformers --upgrade-package huggingface_hub \
	    pytest torch transformers accelerate peft kserve 'tritonclient[http]' 'schemathesis==4.*'
	MOED=$(BUILD)/moed PERF_ANALYZER=$(abspath $(PERF_ANALYZER)) PYTHONPATH=$(CURDIR)/python \
	    $(VENV)/bin/pytest --quiet python/tests $(ARGS)

.PHONY: test-clients
