ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# `serve` is enough for jobs on Keras models. Add `hf` for Hugging Face models, `onnx` and `litert`
# for those outputs, `ray` for --ray, and `cuda` for NVIDIA GPUs: --build-arg EXTRAS=serve,hf,onnx
ARG EXTRAS=serve
WORKDIR /src
COPY . .
RUN python -m venv /opt/pruner
RUN /opt/pruner/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/pruner /opt/pruner
RUN useradd --uid 10001 --create-home pruner && install -d -o pruner /jobs
# To turn jobs on: -v pruner-jobs:/jobs -e PRUNER_JOBS_DIR=/jobs
VOLUME /jobs
USER 10001
WORKDIR /home/pruner
# On this host the server starts only with PRUNER_API_TOKEN or PRUNER_ALLOW_UNAUTHENTICATED.
ENV PATH=/opt/pruner/bin:$PATH PRUNER_HOST=0.0.0.0 PRUNER_PORT=8000
EXPOSE 8000
HEALTHCHECK --start-period=60s --timeout=10s \
    CMD python -c "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:$PRUNER_PORT/healthz')"
CMD ["pruner", "serve"]
