# A base image with blockmap on its PATH, for the CPU: docker build -t blockmap .
FROM debian:12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    g++ cmake ninja-build pkg-config libprotobuf-dev protobuf-compiler libabsl-dev \
    nlohmann-json3-dev libcli11-dev libxxhash-dev libhwy-dev libeigen3-dev libssl-dev \
    libasio-dev libgoogle-glog-dev libunwind-dev libutfcpp-dev prometheus-cpp-dev
WORKDIR /source
COPY . .
RUN cmake -S . -B build -G Ninja -DBLOCKMAP_BUILD_TESTS=OFF \
    && cmake --build build --parallel "$(nproc)" \
    && cmake --install build --strip --prefix /installed

FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
    libabsl20220623 libgoogle-glog0v6 libhwy1 libprotobuf32 libssl3 libxxhash0 \
    libprometheus-cpp-pull1.0 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /installed/bin/ /usr/local/bin/
RUN useradd --uid 1000 --create-home --home-dir /work blockmap && chmod 755 /work
# A number, so that Kubernetes can tell that it is not root.
USER 1000:1000
WORKDIR /work
CMD ["blockmap", "--help"]
