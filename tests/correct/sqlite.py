"""A SQLite database for each rank's items, and one more for the manifests."""

import contextlib
import os
import sqlite3
from pathlib import Path

from conformance import Backend

from . import common

EVERY_RANK = -1


@contextlib.contextmanager
def transaction(folder, name, mode):
    uri = f"{Path(folder, name).absolute().as_uri()}?mode={mode}"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as database, database:
        database.execute("BEGIN IMMEDIATE" if mode == "rwc" else "BEGIN")
        yield database


class SqliteWriter(common.Writer):
    checksums = True
    supports_uncoordinated = True

    def store(self, shard, payloads):
        os.makedirs(self.path, exist_ok=True)
        with transaction(self.path, shard.name, "rwc") as database:
            database.execute("CREATE TABLE items (data BLOB)")
            for data in payloads:
                row = database.execute("INSERT INTO items VALUES (?)", (data,)).lastrowid
                yield (shard.name, row), data

    def publish(self, manifest):
        rank = EVERY_RANK if self.lone_rank is None else self.lone_rank
        with transaction(self.path, "index.db", "rwc") as database:
            database.execute("CREATE TABLE IF NOT EXISTS manifests (rank INTEGER, data BLOB)")
            database.execute(
                "DELETE FROM manifests WHERE :rank = :every OR rank IN (:rank, :every)",
                {"rank": rank, "every": EVERY_RANK},
            )
            database.execute("INSERT INTO manifests VALUES (?, ?)", (rank, manifest))
        # A lone rank cannot tell its peers' databases from debris.
        if rank == EVERY_RANK:
            common.sweep(self.path, self.needed)


class SqliteReader(common.Reader):
    checksums = True

    def manifest(self, rank):
        rank = EVERY_RANK if rank is None else rank
        return self.select("index.db", "SELECT data FROM manifests WHERE rank = ?", rank)

    def fetch(self, blob):
        name, row = blob.address
        return self.select(name, "SELECT data FROM items WHERE rowid = ?", row)

    def select(self, name, query, key):
        # Not read-only: the journal of a crashed writer has to be rolled back.
        with transaction(self.path, name, "rw") as database:
            row = database.execute(query, (key,)).fetchone()
        if row is None:
            raise FileNotFoundError(f"{name} in {self.path} has no entry {key}")
        return row[0]


backend = Backend(
    name="sqlite",
    writer=lambda at: SqliteWriter(str(at)),
    reader=lambda at: SqliteReader(str(at)),
)
