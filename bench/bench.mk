# With ARGS=--help, each target lists its options.

bench: all $(VENV)/bin/uv ## Time moed beside its peers; GGML=DIR and IK=DIR add those builds
	$(PIP_INSTALL) torch 'transformers==5.*' gguf onnx onnxruntime fastapi uvicorn httptools uvloop
	PYTHONPATH=bench$${PYTHONPATH:+:$$PYTHONPATH} $(VENV)/bin/python -m peers --build $(BUILD) \
	    $(GGML:%=--ggml %) $(IK:%=--ik %) $(ARGS)

survey: all $(VENV)/bin/uv ## Time every feature, and rank them by their share of the limit
	$(PIP_INSTALL) numpy gguf safetensors orjson pysimdjson
	PYTHONPATH=bench:python $(VENV)/bin/python -m survey --build $(BUILD) $(ARGS)

.PHONY: bench survey
