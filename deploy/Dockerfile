# The image of a head or a node. From the repository's root:
#
#   docker build --file deploy/Dockerfile --tag stayput:0.2.0 .
#   docker build --file deploy/Dockerfile --tag stayput:0.2.0-gpu --target gpu .
#
# The first holds only the `stayput` command, and the second NCCL and NIXL too. A job's program reaches
# the nodes by itself, and must be able to run with this image's C library.
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bin stayput

FROM build AS build-gpu
RUN apt-get update && apt-get install --yes --no-install-recommends libclang-dev python3-pip
RUN cargo build --locked --release --bin stayput --features nixl
RUN pip install --no-deps --target /opt/native nixl-cu13==1.5.2 nvidia-nccl-cu13

# NVIDIA's container runtime adds the driver, which must be one for CUDA 13.
FROM debian:bookworm-slim AS gpu
COPY --from=build-gpu /opt/native /opt/native
COPY --from=build-gpu /source/target/release/stayput /usr/local/bin/stayput
RUN apt-get update && apt-get install --yes --no-install-recommends ibverbs-providers librdmacm1 \
    && rm -r /var/lib/apt/lists
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    STAYPUT_NIXL_LIBRARY=/opt/native/.nixl_cu13.mesonpy.libs \
    STAYPUT_NCCL_LIBRARY=/opt/native/nvidia/nccl/lib
ENTRYPOINT ["stayput"]

FROM debian:bookworm-slim
RUN useradd --create-home --uid 10001 stayput
COPY --from=build /source/target/release/stayput /usr/local/bin/stayput
USER 10001
WORKDIR /home/stayput
EXPOSE 7463/tcp 7463/udp
ENTRYPOINT ["stayput"]
