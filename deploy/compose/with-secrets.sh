# Runs treadle with the passwords that Compose has mounted as files.
set -eu
PGPASSWORD=$(cat /run/secrets/database_password)
export PGPASSWORD
if [ -e /run/secrets/valkey_password ]; then
    TREADLE_STORAGE_VALKEY_URL=valkey://:$(cat /run/secrets/valkey_password)@valkey:6379
    export TREADLE_STORAGE_VALKEY_URL
fi
exec treadle "$@"
