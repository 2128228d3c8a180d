# The programs are built on the host, so this needs a C library no older than any supported host's.
ARG DEBIAN_IMAGE=debian:trixie-slim
FROM ${DEBIAN_IMAGE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates e2fsprogs libssl3t64 qemu-system-x86 zlib1g \
    && rm -rf /var/lib/apt/lists/*
COPY assets /opt/coppice/assets
COPY bin /opt/coppice/bin
ENV PATH=/opt/coppice/bin:/usr/sbin:/usr/bin
