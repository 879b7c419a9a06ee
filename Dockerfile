# docker build --tag treadle .
# docker run --volume "$PWD:/project:ro" --volume treadle-data:/data --env TREADLE_DB_KEY \
#     --publish 127.0.0.1:60051:60051 --publish 127.0.0.1:5006:5006 --stop-timeout 30 treadle
#
# The server starts only with authentication, or with --insecure. To make the first key, end that
# command with: keys create --data /data --user NAME --role operator
# For PostgreSQL, add --env TREADLE_DATABASE, and for several cores --env TREADLE_WORKERS=4.
# The stop timeout outlasts the 25 seconds that running turns get; Docker's default does not.

ARG PYTHON_VERSION=3.11

FROM python:${PYTHON_VERSION}-slim AS build
# Comma-separated. Without `local` the image is smaller, and for remote models only.
ARG EXTRAS=local,postgres,valkey
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir dist . \
    && python -m venv /opt/treadle \
    && /opt/treadle/bin/pip install --no-cache-dir "$(echo dist/*.whl)${EXTRAS:+[$EXTRAS]}"

FROM python:${PYTHON_VERSION}-slim
RUN useradd --uid 10001 --user-group --create-home treadle \
    && install --directory --owner treadle --group treadle /project /data /cache
COPY --from=build /opt/treadle /opt/treadle
# A key made in here would be lost with the container, so TREADLE_IN_CONTAINER forbids making one.
ENV PATH=/opt/treadle/bin:$PATH \
    TREADLE_IN_CONTAINER=1 \
    TREADLE_HOST=0.0.0.0 \
    TREADLE_DIR=/project \
    TREADLE_DATA=/data \
    XDG_CACHE_HOME=/cache
# A number, which Kubernetes needs to verify runAsNonRoot.
USER 10001:10001
WORKDIR /project
# /cache holds local models, downloaded and converted. Name that volume to download them once.
VOLUME ["/data", "/cache"]
EXPOSE 60051 5006
# No shell in between, so that SIGTERM reaches the server and it drains.
ENTRYPOINT ["treadle"]
CMD ["serve"]
