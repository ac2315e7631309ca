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

bench-neighbours: all $(VENV)/bin/uv ## Time one token beside busy processes and a second daemon
	$(PIP_INSTALL) numpy
	$(VENV)/bin/python bench/neighbours.py --moed $(BUILD)/moed $(ARGS)

bench-streams: all $(VENV)/bin/uv ## Time streams of MODEL=...: in step, beside a prefill, looking ahead
	$(PIP_INSTALL) numpy ml_dtypes safetensors
	$(VENV)/bin/python bench/streams.py $(MODEL) --build $(BUILD) $(ARGS)

REPLAYED := team_work team_run team_job_threads

$(BUILD)/bench/replay: $(BUILD)/bench/replay.o $(ARCHIVES)
	$(call link,$(REPLAYED:%=-Xlinker --wrap=%))

replay: $(BUILD)/bench/replay ## Simulate batches on 16 to 192 threads; needs 9 GiB of memory
	$< $(ARGS)

-include $(wildcard $(BUILD)/bench/*.d $(BUILD)/bench/survey/*.d)
.PHONY: bench bench-neighbours bench-streams replay survey
