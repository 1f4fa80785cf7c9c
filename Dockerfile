ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# For NVIDIA GPUs: --build-arg EXTRAS=serve,cuda
ARG EXTRAS=serve
WORKDIR /src
COPY . .
RUN python -m venv /opt/pruner
RUN /opt/pruner/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/pruner /opt/pruner
RUN useradd --uid 10001 --create-home pruner
USER 10001
WORKDIR /home/pruner
# On this host the server starts only with PRUNER_API_TOKEN or PRUNER_ALLOW_UNAUTHENTICATED.
ENV PATH=/opt/pruner/bin:$PATH PRUNER_HOST=0.0.0.0 PRUNER_PORT=8000
EXPOSE 8000
HEALTHCHECK --start-period=60s --timeout=10s \
    CMD python -c "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:$PRUNER_PORT/healthz')"
CMD ["pruner", "serve"]
