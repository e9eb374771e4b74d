#!/bin/sh
# Runs a hookproof command against the sender whose address is in ready.json.
address=$(grep -o '127\.0\.0\.1:[0-9]*' ready.json) && exec hookproof "$@" --sender "$address"
