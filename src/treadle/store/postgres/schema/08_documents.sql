CREATE TABLE document_indexes (
    key plain PRIMARY KEY,
    holder plain NOT NULL,
    used_at DOUBLE PRECISION NOT NULL
);
CREATE TABLE documents (
    index_key plain NOT NULL,
    path plain NOT NULL,
    signature plain NOT NULL,
    problem plain NOT NULL,
    line BIGINT NOT NULL,
    digest plain NOT NULL,
    version BIGINT NOT NULL,
    passages BIGINT NOT NULL,
    note plain NOT NULL,
    metadata plain NOT NULL,
    PRIMARY KEY (index_key, path)
);
