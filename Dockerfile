# docker build --build-arg DEVICE=cpu --tag maxtext-vllm .
# DEVICE is cpu, cuda13, cuda (for drivers before 580) or tpu. docs/deploying.md has the rest.
FROM python:3.12-slim AS build
ARG DEVICE=cpu
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
WORKDIR /source
COPY . .
RUN pip install --no-cache-dir uv==0.13.15 \
    && case "$DEVICE" in \
        cpu) package=. excluded=libtpu ;; \
        cuda | cuda13) package=".[$DEVICE]" excluded=libtpu ;; \
        tpu) package=. excluded= ;; \
        *) echo "DEVICE must be cpu, cuda13, cuda or tpu." >&2; exit 1 ;; \
    esac \
    && uv venv /opt/venv \
    && uv pip install --python /opt/venv --compile-bytecode --excludes <(echo "$excluded") \
        --constraint requirements.lock --constraint requirements-cuda13.lock "$package"

FROM python:3.12-slim
# The CPU's kernels are built at first use, for the processor that runs them.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --home-dir /cache --create-home vllm
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HOME=/cache VLLM_NO_USAGE_STATS=1
USER 1000
WORKDIR /cache
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
