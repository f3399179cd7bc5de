# From the repository root: docker build --file docker/Dockerfile --target cpu|cuda .

FROM python:3.11-slim-bookworm AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/cas/bin:$PATH
WORKDIR /source
COPY constraints.txt .
# The index of one of PyTorch's own builds. Without it, pip takes the usual one, made for CUDA.
ARG TORCH_INDEX=
RUN python -m venv /opt/cas \
    && pip install --constraint constraints.txt --no-deps ${TORCH_INDEX:+"--index-url=$TORCH_INDEX"} torch
COPY . .
RUN pip install --constraint constraints.txt '.[postgres]' \
    && cp docker/ray_node.py /opt/cas/ray_node.py

FROM python:3.11-slim-bookworm AS cpu
RUN useradd --uid 1000 --create-home cas \
    && install --directory --owner cas --group cas /var/lib/cas /data
COPY --from=build /opt/cas /opt/cas
# With the Hub's cache on the same volume, a study links to a base's weights instead of copying.
ENV PATH=/opt/cas/bin:$PATH CAS_HOME=/var/lib/cas HF_HOME=/var/lib/cas/huggingface
USER 1000:1000
WORKDIR /data
VOLUME /var/lib/cas
EXPOSE 8000
CMD ["cas", "--help"]

# PyTorch's wheels bring the CUDA libraries, and NVIDIA's container toolkit mounts the driver.
# Triton compiles a launcher for each kernel of the compiled blocks.
FROM cpu AS cuda
USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*
USER 1000:1000
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
