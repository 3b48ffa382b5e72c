# The server. From the repository's root: docker build -f docker/Dockerfile -t feedline .
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
ARG EXTRAS=gcs,http,hub,s3
COPY . /src
RUN python -m venv /opt/feedline \
    && /opt/feedline/bin/pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}"

FROM ${BASE_IMAGE}
COPY --from=build /opt/feedline /opt/feedline
ENV PATH=/opt/feedline/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/var/lib/feedline/huggingface \
    FEEDLINE_HOST=0.0.0.0 \
    FEEDLINE_STORE=/var/lib/feedline/state.db \
    FEEDLINE_CACHE=/var/lib/feedline/cache \
    FEEDLINE_DATA_ROOT=/data

COPY docker/healthcheck.py /opt/healthcheck.py
COPY docker/sample.yaml /opt/sample/job.yaml
RUN python -c "import pathlib, feedline_server.cli.demo.corpus as corpus; \
corpus.write_corpus(pathlib.Path('/opt/sample'))"

# A copied file keeps the checkout's mode, and a new volume takes its owner from its folder.
RUN chmod -R a+rX /opt/healthcheck.py /opt/sample \
    && useradd --uid 10001 --create-home feedline \
    && install -d -o feedline -g feedline /var/lib/feedline \
    && install -d /data
USER 10001
WORKDIR /data
VOLUME /var/lib/feedline
EXPOSE 7470 7471

HEALTHCHECK --interval=5s --timeout=10s --start-period=1m CMD ["python", "/opt/healthcheck.py"]
CMD ["feedline", "serve"]
