# Adds Valkey: docker compose -f compose.yaml -f valkey.yaml up
x-replica: &replica
  secrets: [valkey_password]
  depends_on:
    valkey:
      condition: service_healthy

services:
  replica1: *replica
  replica2: *replica

  valkey:
    image: valkey/valkey:9
    user: valkey
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # The password goes in on standard input, so that no list of processes shows it.
    entrypoint:
      - sh
      - -ec
      - |
        exec valkey-server - --appendonly yes --maxmemory 512mb --maxmemory-policy noeviction <<END
        requirepass $$(cat /run/secrets/valkey_password)
        END
    secrets: [valkey_password]
    volumes:
      - valkey:/data
    healthcheck:
      test:
        - CMD-SHELL
        - REDISCLI_AUTH=$$(cat /run/secrets/valkey_password) valkey-cli -h 127.0.0.1 -p 6379 ping | grep -q PONG
      interval: 3s

volumes:
  valkey:

secrets:
  valkey_password:
    file: secrets/valkey_password
