"""Tracks which rows of a batch have a result, in a temporary database so that memory stays constant."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator

from calibration_artifacts.errors import UserError
from groundsteer.batch.rows import BatchRow

DIGEST_LENGTH = 32


class RowIndex:
    """A row's digest depends on its request and not on its position, so the input may grow between runs."""

    def __init__(self, read_rows: Callable[[], Iterator[BatchRow]]) -> None:
        """Index the rows. Raise UserError if none is a valid request."""
        self._read_rows = read_rows
        # SQLite deletes a database without a name when it is closed, or the process is killed.
        self._database = sqlite3.connect("")
        self._database.executescript(
            "CREATE TABLE rows (digest TEXT PRIMARY KEY, is_done INTEGER DEFAULT 0) WITHOUT ROWID;"
            "CREATE TABLE custom_ids (custom_id BLOB PRIMARY KEY, row_number INTEGER) WITHOUT ROWID;"
            "CREATE TABLE invalid_rows (digest BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID;"
        )
        self.num_rows = num_invalid_rows = 0
        first_error = "it is empty"
        for digest, row in self._identify_rows():
            self._database.execute("INSERT INTO rows (digest) VALUES (?)", (digest,))
            if row.error_message and not num_invalid_rows:
                first_error = f"{row.location}: {row.error_message}"
            self.num_rows += 1
            num_invalid_rows += bool(row.error_message)
        if num_invalid_rows == self.num_rows:
            self.close()
            raise UserError(
                f"the input has no valid request ({first_error}). Each line must be a JSON object with "
                "`custom_id`, `method`, `url` and `body`."
            )

    def close(self) -> None:
        self._database.close()

    def _is_duplicate(self, custom_id: str, row_number: int) -> bool:
        # A file's name may contain surrogates, which SQLite's text cannot.
        key = custom_id.encode(errors="surrogatepass")
        self._database.execute("INSERT OR IGNORE INTO custom_ids VALUES (?, ?)", (key, row_number))
        cursor = self._database.execute("SELECT row_number FROM custom_ids WHERE custom_id = ?", (key,))
        return cursor.fetchone() != (row_number,)

    def _identify_rows(self) -> Iterator[tuple[str, BatchRow]]:
        self._database.execute("DELETE FROM invalid_rows")
        for row_number, row in enumerate(self._read_rows()):
            if row.custom_id is not None and self._is_duplicate(row.custom_id, row_number):
                row = row._replace(error_message="an earlier line has the same `custom_id`")
            digest = hashlib.sha256(row.identity)
            if row.error_message:
                # Invalid lines may be identical, and their line numbers change when rows are added.
                query = "INSERT INTO invalid_rows VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1"
                cursor = self._database.execute(f"{query} RETURNING count", (digest.digest(),))
                digest.update(b"\0%d" % cursor.fetchall()[0])
            yield digest.hexdigest()[:DIGEST_LENGTH], row

    def set_done(self, digest: str) -> bool:
        """Record that a row has a result. Return False if no row without one has `digest`."""
        query = "UPDATE rows SET is_done = 1 WHERE digest = ? AND NOT is_done"
        return self._database.execute(query, (digest,)).rowcount == 1

    def read_pending_rows(self) -> Iterator[tuple[str, BatchRow]]:
        """Read the input again, and yield the digest and the row of each that has no result."""
        num_rows = 0
        for digest, row in self._identify_rows():
            num_rows += 1
            state = self._database.execute("SELECT is_done FROM rows WHERE digest = ?", (digest,)).fetchone()
            if state is None:
                raise UserError(f"{row.location} of the input changed during the run; run the command again")
            if not state[0]:
                yield digest, row
        if num_rows != self.num_rows:
            raise UserError("the input changed during the run; run the command again")
