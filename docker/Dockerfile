# The server. From the repository's root: docker build -f docker/Dockerfile -t feedline .
ARG BASE_IMAGE=python:3.12-slim

# An empty package brings the dependencies, so that a change to the source leaves them be.
FROM ${BASE_IMAGE} AS dependencies
ARG EXTRAS=dask,gcs,http,s3
WORKDIR /src
COPY pyproject.toml .
RUN mkdir -p client/feedline server/feedline_server \
    && touch LICENSE README.md client/feedline/__init__.py server/feedline_server/__init__.py \
    && python -m venv /opt/feedline \
    && /opt/feedline/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}" \
    && /opt/feedline/bin/pip uninstall --yes feedline

FROM ${BASE_IMAGE} AS package
RUN pip install --no-cache-dir "hatchling>=1.27"
COPY . /src
RUN pip wheel --no-build-isolation --no-deps --wheel-dir /wheel /src

FROM ${BASE_IMAGE}
COPY --from=dependencies /opt/feedline /opt/feedline
ENV PATH=/opt/feedline/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HOME=/tmp \
    HF_HOME=/var/lib/feedline/huggingface \
    FEEDLINE_HOST=0.0.0.0 \
    FEEDLINE_STORE=/var/lib/feedline/state.db \
    FEEDLINE_CACHE=/var/lib/feedline/cache \
    FEEDLINE_DATA_ROOT=/data
# A new volume takes its mode from its folder, which is open to whichever user id runs this.
RUN useradd --uid 10001 --home-dir /tmp --no-create-home feedline \
    && install -d -m 1777 /var/lib/feedline \
    && install -d /data

RUN --mount=from=package,target=/package \
    pip install --no-cache-dir --no-deps --no-index /package/wheel/*.whl \
    && install -m 644 /package/src/docker/forward.py /package/src/docker/healthcheck.py /opt \
    && install -D -m 644 /package/src/docker/sample.yaml /opt/sample/job.yaml \
    && python -c "import pathlib, feedline_server.cli.demo.corpus as corpus; \
corpus.write_corpus(pathlib.Path('/opt/sample'))"

LABEL org.opencontainers.image.title=feedline org.opencontainers.image.version=0.2.0
USER 10001
WORKDIR /data
VOLUME /var/lib/feedline
EXPOSE 7470 7471

HEALTHCHECK --interval=5s --timeout=10s --start-period=1m CMD ["python", "-I", "/opt/healthcheck.py"]
CMD ["feedline", "serve"]
