"""Brings one copy to the state that the journal wants, and records the lineage of what was done."""

import logging
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from hcrs_streams.errors import BadInput
from hcrs_streams.events.codec import Json
from hcrs_streams.events.quantities import shown
from hcrs_streams.sidecar.data import lineage
from hcrs_streams.sidecar.data.adapter import Adapter, Copy, File
from hcrs_streams.sidecar.data.journal import Entry, Journal
from hcrs_streams.sidecar.data.settings import Settings

log = logging.getLogger(__name__)


class _Unwanted(Exception):
    """A later decision has overtaken the copying."""


def describe(copy: Copy) -> str:
    return f"{copy.tenant}/{copy.dataset} version {copy.version} on {copy.tier} in {copy.region}"


class Work:
    def __init__(self, settings: Settings, journal: Journal, entry: Entry, is_needed: bool) -> None:
        self._is_needed = is_needed
        self._settings, self._journal, self._entry, self._copy = settings, journal, entry, entry.place
        self._statistics = {"size": 0, "fileCount": 0}

    def __call__(self) -> None:
        try:
            if self._is_needed:
                self._materialize()
            else:
                self._drop()
        except _Unwanted:
            return
        with self._latest() as latest:
            if latest.position == self._entry.position:
                latest.is_settled = not (self._is_needed and latest.wanted == "stale")
                latest.is_made, latest.to_warm = self._is_needed, False

    @contextmanager
    def _latest(self) -> Iterator[Entry]:
        """The entry as it is now, to change. Decisions keep arriving while the work goes on."""
        with self._journal.transaction():
            entry = self._journal.entry(self._copy)
            assert entry
            yield entry
            self._journal.put(entry)

    def _adapter(self, region: str) -> Adapter:
        if region not in self._settings.adapters:
            raise BadInput(f"the settings have no region {region}")
        return self._settings.adapters[region]

    def _materialize(self) -> None:
        copy, target = self._copy, self._adapter(self._copy.region)
        if target.has(copy):
            self._finish("COMPLETE")
        else:
            self._finish("ABORT", "the process was stopped")
            self._copy_to(target)
        if self._entry.to_warm:
            target.prefetch(copy)
            log.info("Warmed %s", describe(copy))

    def _copy_to(self, target: Adapter) -> None:
        copy, source = self._copy, self._adapter(self._entry.source)
        if not source.sources:
            raise BadInput(f"the settings of {self._entry.source} have no `sources`")
        files, origin = iter(source.read(copy)), f"{source.sources}/{copy.path}"
        if (first := next(files, None)) is None:
            raise BadInput(f"its source {origin} is missing or empty")
        self._begin("materialize", [self._dataset(origin)], [self._dataset(target.uri(copy), "CREATE")])
        try:
            target.materialize(copy, self._checked(chain([first], files)))
        except _Unwanted:
            self._finish("ABORT", "the copy is no longer wanted")
            raise
        except Exception as error:
            self._finish("FAIL", str(error) or type(error).__name__)
            raise
        self._finish("COMPLETE")
        log.info("Copied %s to %s", describe(copy), target.uri(copy))

    def _checked(self, files: Iterable[File]) -> Iterator[File]:
        for file in files:
            # An object store takes any key, and a file system would follow it.
            if "\0" in file.name or not {"", ".", ".."}.isdisjoint(file.name.split("/")):
                raise BadInput(f"its source has a file whose name is no plain path: {shown(file.name)}")
            with self._journal.transaction():
                latest = self._journal.entry(self._copy)
                if latest and latest.wanted != "present" and may_go(self._journal, latest):
                    raise _Unwanted
            self._statistics["size"] += file.size
            self._statistics["fileCount"] += 1
            yield file

    def _drop(self) -> None:
        copy = self._copy
        self._finish("ABORT", "the process was stopped")
        try:
            target = self._adapter(copy.region)
            uri = target.uri(copy)
        except BadInput:
            if self._entry.is_touched:
                raise
            return
        if target.drop(copy):
            self._begin("drop", [], [self._dataset(uri, "DROP")])
            self._finish("COMPLETE")
            log.info("Deleted %s", describe(copy))

    def _dataset(self, uri: str, change: str = "") -> Json:
        return lineage.dataset(uri, self._copy.version, self._entry.classifications, change)

    def _begin(self, action: str, inputs: list[Json], outputs: list[Json]) -> None:
        with self._latest() as latest:
            latest.is_touched = True
            if target := self._settings.lineage:
                namespace, job = f"{target.namespace}.{action}", f"{self._copy.tenant}/{self._copy.dataset}"
                latest.run = lineage.run(namespace, job, uuid.uuid4(), inputs, outputs)
                self._journal.post(lineage.event("START", _now_ms(), latest.run))

    def _finish(self, kind: str, error: str = "") -> None:
        """End the open run, if there is one."""
        with self._latest() as latest:
            if run := latest.run:
                if kind == "COMPLETE" and self._statistics["fileCount"]:
                    run["outputs"][0]["outputFacets"] = lineage.facet("outputStatistics", **self._statistics)
                self._journal.post(lineage.event(kind, _now_ms(), run, error))
            latest.run = None


def may_go(journal: Journal, entry: Entry) -> bool:
    return entry.wanted == "absent" or not journal.is_read(entry.place)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
