# Makes those of the files in secrets/ that are missing.
set -eu
cd "$(dirname "$0")"
# The folder keeps other users out. The files must be readable to the containers' users.
mkdir -p secrets
chmod 700 secrets
for name in db_key database_password superuser_password valkey_password; do
    [ -s "secrets/$name" ] || openssl rand -hex 32 >"secrets/$name"
    chmod 644 "secrets/$name"
done
[ -e secrets/models.env ] || echo "# Such as: ANTHROPIC_API_KEY=..." >secrets/models.env
echo "Put your model's key into secrets/models.env. Back up secrets/db_key: the data is lost without it."
