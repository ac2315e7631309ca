# With ARGS=--help, each target lists its options.

bench: all $(VENV)/bin/uv ## Time moed beside its peers; GGML=DIR and IK=DIR add those builds
	$(PIP_INSTALL) torch 'transformers==5.*' gguf onnx onnxruntime fastapi uvicorn httptools uvloop
	PYTHONPATH=bench$${PYTHONPATH:+:$$PYTHONPATH} $(VENV)/bin/python -m peers --build $(BUILD) \
	    $(GGML:%=--ggml %) $(IK:%=--ik %) $(ARGS)

$(BUILD)/bench/survey/calls: %: %.o $(LIBRARY)
	echo "  link   $@"
	$(CC) $(CFLAGS) $(LDFLAGS) $^ -Wl,-rpath,$(abspath $(BUILD)) -o $@

survey: all llama-plugin $(BUILD)/bench/survey/calls $(VENV)/bin/uv ## Time every feature, and rank them by their share of the limit
	$(call build_llama,llama-bench)
	$(PIP_INSTALL) numpy gguf safetensors orjson pysimdjson
	PYTHONPATH=bench:python:$(LLAMA_CPP)/gguf-py $(VENV)/bin/python -m survey --build $(BUILD) \
	    --llama-bin $(LLAMA_BIN) $(ARGS)

.PHONY: bench survey
-include $(wildcard $(BUILD)/bench/survey/*.d)
