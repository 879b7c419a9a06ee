CREATE TABLE vector_spaces (corpus plain PRIMARY KEY, model plain NOT NULL);
CREATE TABLE passages (rowid BIGINT PRIMARY KEY);
CREATE TABLE passages_signs (id BIGINT PRIMARY KEY);
