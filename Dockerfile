# The default target is the daemon. `--target chat` is llama-server with moed's plugin. Each is one
# image for every CPU of its architecture: the kernels are picked at the start.
FROM debian:bookworm-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
        gcc libc6-dev make pkg-config libmicrohttpd-dev libjansson-dev libhwloc-dev \
        libcurl4-openssl-dev
COPY . /src
RUN make -C /src CFLAGS=-O2 LDFLAGS=-s

FROM build AS build-chat
RUN apt-get install -y --no-install-recommends cmake g++ python3-venv ca-certificates
# This gcc cannot build all of llama.cpp's variants for Arm, so there it has the baseline alone.
RUN variants=$([ "$(uname -m)" = x86_64 ] && echo ON || echo OFF) \
    && make -C /src llama-plugin llama-server CFLAGS=-O2 LDFLAGS=-s LLAMA_CMAKE="-DGGML_NATIVE=OFF \
        -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=$variants -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"

FROM debian:bookworm-slim AS chat
RUN apt-get update && apt-get install -y --no-install-recommends \
        libgomp1 libjansson4 libhwloc15 curl ca-certificates \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=build-chat /src/build/llama.cpp-build/bin /opt/llama.cpp
COPY --from=build-chat /src/build/llama.cpp/LICENSE /opt/llama.cpp/
COPY --from=build-chat /src/build/libggml-moed.so /usr/local/lib/
ENV GGML_BACKEND_PATH=/usr/local/lib/libggml-moed.so LLAMA_ARG_HOST=0.0.0.0
EXPOSE 9931
USER 65534:65534
HEALTHCHECK --interval=10s --start-period=1h \
    CMD curl --fail --silent --noproxy '*' "http://127.0.0.1:${LLAMA_ARG_PORT:-9931}/health" || exit 1
# Like the daemon, it does not serve the network without a key unless it is told to.
ENTRYPOINT ["sh", "-c", ": ${LLAMA_API_KEY?give a key, or an empty one to serve everybody}; \
    exec /opt/llama.cpp/llama-server \"$@\"", "moed-chat"]

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
        libgomp1 libmicrohttpd12 libjansson4 libhwloc15 curl ca-certificates \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=build /src/build/moed /src/build/moed-load /usr/local/bin/

# A published port reaches only a daemon that listens on all interfaces. moed then refuses to start
# without MOED_API_KEY or --no-auth.
ENV MOED_HOST=0.0.0.0
EXPOSE 8080
USER 65534:65534
# A large model may take many minutes to load, and /readyz fails until it has.
HEALTHCHECK --interval=10s --start-period=1h \
    CMD curl --fail --silent --noproxy '*' "http://127.0.0.1:${MOED_PORT:-8080}/readyz" || exit 1
ENTRYPOINT ["moed"]
CMD ["serve"]
