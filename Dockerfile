# One image for every CPU of its architecture: moed picks its kernels when it starts.
FROM debian:bookworm-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
        gcc libc6-dev make pkg-config libmicrohttpd-dev libjansson-dev libcurl4-openssl-dev
COPY . /src
RUN make -C /src CFLAGS=-O2 LDFLAGS=-s

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
        libgomp1 libmicrohttpd12 libjansson4 curl ca-certificates \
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
