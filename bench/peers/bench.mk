# `make bench ARGS=--help` lists the options.

bench: all $(VENV)/bin/uv ## Time moed beside its peers; GGML=DIR and IK=DIR add those builds
	$(PIP_INSTALL) torch 'transformers==5.*' gguf onnx onnxruntime fastapi uvicorn httptools uvloop
	PYTHONPATH=bench $(VENV)/bin/python -m peers --build $(BUILD) \
	    $(GGML:%=--ggml %) $(IK:%=--ik %) $(ARGS)

.PHONY: bench
