# An example trainer: the client and torch, and nothing of the server.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
# What `uv pip install` is given. Unlike pip, it knows where torch's builds without CUDA are.
ARG TORCH="torch --torch-backend=cpu"
RUN python -m venv /opt/feedline \
    && python -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir "uv>=0.8" \
    && /opt/uv/bin/uv pip install --no-cache --compile-bytecode --python /opt/feedline $TORCH
COPY client /src
RUN /opt/feedline/bin/pip install --no-cache-dir /src

FROM ${BASE_IMAGE}
COPY --from=build /opt/feedline /opt/feedline
ENV PATH=/opt/feedline/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    OMP_NUM_THREADS=1
COPY examples/train_ddp.py /opt/train_ddp.py

# A copied file keeps the checkout's mode, and a new volume takes its owner from its folder.
RUN chmod a+r /opt/train_ddp.py \
    && useradd --uid 10001 --create-home feedline \
    && install -d -o feedline -g feedline /checkpoints
USER 10001
WORKDIR /checkpoints

CMD ["python", "/opt/train_ddp.py", "--help"]
