"""What is wanted of each copy, who reads it, and the lineage that is still to be sent."""

import fcntl
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import orjson
from pydantic import BaseModel

from hcrs_streams.errors import BadInput, ServerFailure
from hcrs_streams.events.codec import Json
from hcrs_streams.events.quantities import DAY_MS
from hcrs_streams.sidecar.data.adapter import Copy

# Far longer than the topics keep a decision.
_KEPT_MS = 30 * DAY_MS
_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS copies (copy BLOB PRIMARY KEY, tenant TEXT, dataset TEXT, settled INTEGER, row TEXT);
CREATE INDEX IF NOT EXISTS by_dataset ON copies (tenant, dataset);
CREATE INDEX IF NOT EXISTS unsettled ON copies (tenant, dataset) WHERE NOT settled;
CREATE TABLE IF NOT EXISTS readers (allocation TEXT, began INTEGER, ended INTEGER, copy BLOB, run BLOB,
    PRIMARY KEY (allocation, began));
CREATE INDEX IF NOT EXISTS by_end ON readers (ended, copy);
CREATE TABLE IF NOT EXISTS outbox (number INTEGER PRIMARY KEY AUTOINCREMENT, event BLOB);
"""
Name = tuple[str, str]
Wanted = Literal["present", "stale", "absent"]


class Entry(BaseModel):
    place: Copy
    source: str
    classifications: tuple[str, ...]
    # A stale copy is deleted once nobody reads it.
    wanted: Wanted
    # The time and seq of the last decision taken in, by which repeats are known.
    position: tuple[int, int]
    is_settled: bool = False
    to_warm: bool = False
    is_touched: bool = False
    is_made: bool = False
    # The lineage run of a copying that has not ended.
    run: Json | None = None


class Journal:
    """Use it only within `transaction()`. One process holds it at a time."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path, self._turn, self._lock = (
            folder / "data.sqlite",
            threading.Lock(),
            (folder / "lock").open("w"),
        )
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise BadInput(f"another `hcrs data` is using {folder}") from None
        self._db = sqlite3.connect(self._path, check_same_thread=False)
        with self.transaction():
            self._db.executescript(_SCHEMA)

    def close(self) -> None:
        with self._turn:
            self._db.close()
            self._lock.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self._turn, self._db:
                yield
        except sqlite3.Error as error:
            raise ServerFailure(f"{self._path}: {error}") from None

    def entries(self, name: Name) -> dict[Copy, Entry]:
        rows = self._db.execute("SELECT row FROM copies WHERE tenant = ? AND dataset = ?", name)
        return {entry.place: entry for entry in (Entry.model_validate_json(row) for (row,) in rows)}

    def entry(self, copy: Copy) -> Entry | None:
        row = self._db.execute("SELECT row FROM copies WHERE copy = ?", (_key(copy),)).fetchone()
        return Entry.model_validate_json(row[0]) if row else None

    def put(self, entry: Entry) -> None:
        row = (_key(entry.place), *entry.place[:2], entry.is_settled, entry.model_dump_json())
        self._db.execute("REPLACE INTO copies VALUES (?, ?, ?, ?, ?)", row)

    def unsettled(self) -> list[Entry]:
        rows = self._db.execute("SELECT row FROM copies WHERE NOT settled")
        return [Entry.model_validate_json(row) for (row,) in rows]

    def count_copies(self) -> int:
        """Those that are wanted and made, and those that are kept for their readers."""
        query = "SELECT count(*) FROM copies WHERE settled = (json_extract(row, '$.wanted') = 'present')"
        return int(self._db.execute(query).fetchone()[0])

    def begin_reading(self, allocation: str, at_ms: int, copy: Copy, run: Json) -> bool:
        """Returns whether this is news."""
        row = (allocation, at_ms, _key(copy), orjson.dumps(run))
        return bool(self._db.execute("INSERT OR IGNORE INTO readers VALUES (?, ?, NULL, ?, ?)", row).rowcount)

    def end_reading(self, allocation: str, at_ms: int) -> list[Json]:
        """Returns the runs that end."""
        query = "UPDATE readers SET ended = ? WHERE allocation = ? AND began <= ? AND +ended IS NULL RETURNING run"
        runs = [orjson.loads(run) for (run,) in self._db.execute(query, (at_ms, allocation, at_ms))]
        if runs:
            self._db.execute("DELETE FROM readers WHERE ended < ?", (at_ms - _KEPT_MS,))
        return runs

    def is_read(self, copy: Copy) -> bool:
        return bool(
            self._db.execute(
                "SELECT 1 FROM readers WHERE ended IS NULL AND copy = ?", (_key(copy),)
            ).fetchone()
        )

    def post(self, event: Json) -> None:
        self._db.execute("INSERT INTO outbox (event) VALUES (?)", (orjson.dumps(event),))

    def posted(self, most: int) -> list[tuple[int, bytes]]:
        return self._db.execute(
            "SELECT number, event FROM outbox ORDER BY number LIMIT ?", (most,)
        ).fetchall()

    def sent(self, number: int) -> None:
        self._db.execute("DELETE FROM outbox WHERE number <= ?", (number,))


def _key(copy: Copy) -> bytes:
    return orjson.dumps(list(copy))
