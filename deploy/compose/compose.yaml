# Two replicas behind Traefik, on one PostgreSQL. docs/containers.md has the steps.
name: treadle

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-replica: &replica
  <<: *confined
  image: treadle:replicas
  pull_policy: never
  entrypoint: [sh, /etc/treadle/with-secrets.sh]
  command: [serve]
  env_file: secrets/models.env
  environment:
    TREADLE_DATABASE: postgresql://treadle@postgres:5432/treadle
    TREADLE_DB_KEY_FILE: /run/secrets/db_key
  secrets: [db_key, database_password]
  volumes:
    - ${TREADLE_PROJECT:-./project}:/project:ro
    - ./with-secrets.sh:/etc/treadle/with-secrets.sh:ro
  tmpfs: [/tmp]
  stop_grace_period: 35s # outlasts server.drain_seconds
  depends_on:
    postgres:
      condition: service_healthy
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:5006/ready")
    interval: 5s
    timeout: 3s
    start_period: 60s

services:
  # For another replica, add it here, in routes.yaml and in valkey.yaml.
  replica1:
    <<: *replica
    build:
      context: ../..
      args:
        EXTRAS: postgres,valkey
  replica2: *replica

  balancer:
    <<: *confined
    image: traefik:v3.7
    user: "65534:65534"
    command:
      - --entryPoints.grpc.address=:60051
      - --entryPoints.http.address=:5006
      - --entryPoints.ping.address=127.0.0.1:8082
      # Or a call that is still sending after a minute would be cut.
      - --entryPoints.grpc.transport.respondingTimeouts.readTimeout=0
      - --entryPoints.http.transport.respondingTimeouts.readTimeout=0
      - --providers.file.filename=/etc/traefik/routes.yaml
      - --ping.entryPoint=ping
      - --global.checkNewVersion=false
      - --global.sendAnonymousUsage=false
    volumes:
      - ./routes.yaml:/etc/traefik/routes.yaml:ro
    ports: # on loopback, as tokens cross them in the clear
      - 127.0.0.1:60051:60051
      - 127.0.0.1:5006:5006
    depends_on: [replica1, replica2]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8082/ping"]
      interval: 5s

  postgres:
    image: pgvector/pgvector:pg18
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD_FILE: /run/secrets/superuser_password
    secrets: [superuser_password, database_password]
    volumes:
      - postgres:/var/lib/postgresql
      - ./database.sql:/docker-entrypoint-initdb.d/database.sql:ro
    shm_size: 256m
    healthcheck:
      # Over TCP, which stays shut until database.sql has run.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, treadle]
      interval: 3s
      start_period: 60s

volumes:
  postgres:

secrets:
  db_key:
    file: secrets/db_key
  database_password:
    file: secrets/database_password
  superuser_password:
    file: secrets/superuser_password
