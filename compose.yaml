# Both daemons, for tests: a sender, and a verifier that watches it and stores the traces of both.
#
#   HOOKPROOF_TOKEN=$(cat token) docker compose up --wait

x-daemon: &daemon
  build: .
  secrets: [token]

x-traces: &traces
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://127.0.0.1:7411
  OTEL_EXPORTER_OTLP_TRACES_PROTOCOL: grpc
  OTEL_EXPORTER_OTLP_HEADERS: authorization=Bearer%20${HOOKPROOF_TOKEN:?set it to a long random string}

services:
  verifier:
    <<: *daemon
    command: [hookproof-verifier]
    environment:
      <<: *traces
      HOOKPROOF_VERIFIER_LISTEN: 0.0.0.0:7411
      HOOKPROOF_VERIFIER_HTTP_LISTEN: 0.0.0.0:7412
      HOOKPROOF_VERIFIER_METRICS_LISTEN: 127.0.0.1:7414
      HOOKPROOF_VERIFIER_PUBLIC_URL: http://127.0.0.1:7412
      HOOKPROOF_VERIFIER_TOKEN_FILE: /run/secrets/token
      HOOKPROOF_VERIFIER_SENDER: 127.0.0.1:7410
      HOOKPROOF_VERIFIER_SENDER_TOKEN_FILE: /run/secrets/token
    ports:
      - 127.0.0.1:7410:7410
      - 127.0.0.1:7411:7411
      - 127.0.0.1:7412:7412
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:7414/readyz"]
      interval: 2s

  sender:
    <<: *daemon
    command: [hookproof-sender]
    # The containers share a network, so that an inbox has the same URL for the sender and the host.
    network_mode: service:verifier
    environment:
      <<: *traces
      HOOKPROOF_SENDER_LISTEN: 0.0.0.0:7410
      HOOKPROOF_SENDER_METRICS_LISTEN: 127.0.0.1:7413
      HOOKPROOF_SENDER_TOKEN_FILE: /run/secrets/token
      HOOKPROOF_SENDER_ALLOW_NET: loopback
    volumes:
      - store:/data
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:7413/readyz"]
      interval: 2s

secrets:
  token:
    environment: HOOKPROOF_TOKEN

volumes:
  store:
