# The command and both daemons in one image. compose.yaml runs the pair.
FROM rust:1.100-trixie AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked -p hookproof -p hookproof-sender -p hookproof-verifier \
    && install -D -t /out \
        target/release/hookproof target/release/hookproof-sender target/release/hookproof-verifier

FROM debian:trixie-slim
# curl is for health checks, which request /readyz on the port of --metrics-listen.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home hookproof \
    && install -d -o hookproof -m 700 /data
COPY --from=build /out/ /usr/local/bin/
USER 10001
ENV HOOKPROOF_SENDER_DATA_DIR=/data/store
EXPOSE 7410 7411 7412
CMD ["hookproof", "--help"]
