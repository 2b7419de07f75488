# Builds for the platform that it runs on, amd64 or arm64. docker buildx emulates the other.
ARG TOOLCHAIN=toolchain

FROM rust:1.95-slim-bookworm AS toolchain
RUN apt-get update \
    && apt-get install --yes --no-install-recommends musl-tools \
    && rustup target add "$(uname -m)-unknown-linux-musl"

FROM ${TOOLCHAIN} AS build
WORKDIR /build
# The dependencies get a layer of their own, which lasts until a manifest changes.
COPY Cargo.toml Cargo.lock ./
COPY tests/bed/Cargo.toml tests/bed/
COPY tests/judge/Cargo.toml tests/judge/
COPY tests/simulation/Cargo.toml tests/simulation/
COPY scripts/build-static scripts/
RUN mkdir src tests/bed/src tests/judge/src tests/simulation/src \
    && echo 'fn main() {}' >src/main.rs \
    && touch src/lib.rs tests/bed/src/lib.rs tests/judge/src/lib.rs tests/simulation/src/lib.rs \
    && scripts/build-static
COPY src src
RUN touch src/*.rs && cp "$(scripts/build-static)" /daemonset-scale

FROM scratch
LABEL org.opencontainers.image.title=daemonset-scale org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /daemonset-scale /daemonset-scale
USER 65532:65532
EXPOSE 8080 10250
ENTRYPOINT ["/daemonset-scale"]
CMD ["serve"]
