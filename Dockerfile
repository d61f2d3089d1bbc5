# motorpool on an NVIDIA GPU. This image has not been built or run.
#
#   docker build -t motorpool .
#   docker run --gpus all -p 7733:7733 -e MOTORPOOL_TOKEN -v "$PWD/policy:/policy:ro" motorpool /policy
#
# CUDA and cuDNN come as wheels with the `gpu` extra, so the host needs only a CUDA 13 driver and
# the NVIDIA Container Toolkit.
FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY . .
RUN UV_PROJECT_ENVIRONMENT=/opt/motorpool \
    uv sync --locked --no-cache --no-dev --no-editable --compile-bytecode --extra gpu

FROM python:3.12-slim
COPY --from=build /opt/motorpool /opt/motorpool
ENV PATH=/opt/motorpool/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER nobody
EXPOSE 7733 7734
ENTRYPOINT ["motorpool", "serve", "--device", "cuda", "--log-format", "json", \
    "--listen", "0.0.0.0:7733", "--http", "0.0.0.0:7734"]
