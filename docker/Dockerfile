# From the repository's root: docker build -f docker/Dockerfile -t feedline .
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
COPY . /src
RUN python -m venv /opt/feedline && /opt/feedline/bin/pip install --no-cache-dir /src

FROM ${BASE_IMAGE}
COPY --from=build /opt/feedline /opt/feedline
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home feedline \
    && install -d -o feedline -g feedline /var/lib/feedline \
    && install -d /data
USER 10001
WORKDIR /data

ENV PATH=/opt/feedline/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/var/lib/feedline/huggingface \
    FEEDLINE_HOST=0.0.0.0 \
    FEEDLINE_STORE=/var/lib/feedline/state.db \
    FEEDLINE_CACHE=/var/lib/feedline/cache \
    FEEDLINE_DATA_ROOT=/data
VOLUME /var/lib/feedline
EXPOSE 7470 7471

HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD no_proxy=127.0.0.1 python -c "import sys, urllib.request as r; r.urlopen(sys.argv[1])" \
    "http://127.0.0.1:${FEEDLINE_HTTP_PORT:-7471}/healthz"

CMD ["feedline", "serve"]
