# An example trainer: the client and torch, and nothing of the server.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS dependencies
# What `uv pip install` is given. Unlike pip, it knows where torch's builds without CUDA are.
ARG TORCH="torch --torch-backend=cpu"
RUN python -m venv /opt/feedline \
    && python -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir "uv>=0.8"
COPY client/pyproject.toml /src/
RUN /opt/uv/bin/uv pip install --no-cache --compile-bytecode --python /opt/feedline \
    --requirements /src/pyproject.toml $TORCH

FROM ${BASE_IMAGE} AS package
RUN pip install --no-cache-dir "hatchling>=1.27"
COPY docker/rank.py examples/train_ddp.py /scripts/
COPY client /src
RUN pip wheel --no-build-isolation --no-deps --wheel-dir /wheel /src

FROM ${BASE_IMAGE}
COPY --from=dependencies /opt/feedline /opt/feedline
ENV PATH=/opt/feedline/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HOME=/tmp \
    OMP_NUM_THREADS=1
# A new volume takes its mode from its folder, which is open to whichever user id runs this.
RUN useradd --uid 10001 --home-dir /tmp --no-create-home feedline \
    && install -d -m 1777 /checkpoints

RUN --mount=from=package,target=/package \
    pip install --no-cache-dir --no-deps --no-index /package/wheel/*.whl \
    && install -m 644 /package/scripts/*.py /opt

LABEL org.opencontainers.image.title=feedline-trainer org.opencontainers.image.version=0.2.0
USER 10001
WORKDIR /checkpoints

CMD ["python", "/opt/train_ddp.py", "--help"]
