-- psql runs this once, as the superuser. Treadle gets an ordinary role, as row-level security would
-- not bind a superuser.
\set password `cat /run/secrets/database_password`
CREATE ROLE treadle LOGIN PASSWORD :'password';
CREATE DATABASE treadle OWNER treadle;
\connect treadle
CREATE EXTENSION vector;
