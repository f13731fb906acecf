"""Folds decisions into the journal. Nothing is copied here, so a replay copies only what is still wanted."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress

from hcrs_streams.events.codec import Json
from hcrs_streams.policy.catalog import SOURCE
from hcrs_streams.sidecar.data import lineage
from hcrs_streams.sidecar.data.adapter import Copy
from hcrs_streams.sidecar.data.decisions import Change, Decision, End, Start
from hcrs_streams.sidecar.data.journal import Entry, Journal, Wanted
from hcrs_streams.sidecar.data.settings import Settings

# A release can be read just before its allocation.
_RECENT_ENDS = 50_000


class Wishes:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self._settings, self._journal = settings, journal
        self._recent: OrderedDict[str, End] = OrderedDict()

    def take(self, decisions: Iterable[Decision]) -> None:
        """All of them, or none if reading them fails."""
        with self._journal.transaction():
            for decision in decisions:
                match decision:
                    case Change():
                        self._change(decision)
                    case Start():
                        self._start(decision)
                    case End():
                        self._end(decision)

    def _change(self, change: Change) -> None:
        named, position = change.copied, (change.time, change.seq)
        entries = self._journal.entries(named[:2])
        blank = Entry(place=named, source=change.source, classifications=(), wanted="absent", position=(0, 0))
        entries.setdefault(named, blank)
        for entry in entries.values():
            if entry.position < position and (wanted := _outcome(change, entry)):
                entry.is_settled = entry.is_settled and entry.wanted == wanted == "absent"
                entry.wanted, entry.position = wanted, position
                entry.is_made = entry.is_made and wanted != "absent"
                entry.to_warm = wanted == "present" and (entry.to_warm or change.type == "prefetch")
                if entry.place == named:
                    entry.source = change.source if wanted == "present" else entry.source
                    entry.classifications = change.classifications
                self._journal.put(entry)

    def _start(self, start: Start) -> None:
        copy, run = start.copied, {}
        if target := self._settings.lineage:
            job = f"{start.tenant}/{start.workload}"
            run = lineage.run(target.namespace, job, (start.allocation, start.time), [self._input(copy)], [])
        if self._journal.begin_reading(start.allocation, start.time, copy, run):
            if run:
                self._journal.post(lineage.event("START", start.time, run))
            if end := self._recent.get(start.allocation):
                self._end(end)

    def _input(self, copy: Copy) -> Json:
        uri = f"hcrs://{copy.region}/{copy.tier}/{copy.path}"
        with suppress(Exception):
            store = self._settings.adapters[copy.region]
            uri = f"{store.sources}/{copy.path}" if copy.tier == SOURCE and store.sources else store.uri(copy)
        return lineage.dataset(uri, copy.version)

    def _end(self, end: End) -> None:
        for run in filter(None, self._journal.end_reading(end.allocation, end.time)):
            self._journal.post(lineage.ending(end, run))
        self._recent[end.allocation] = end
        if len(self._recent) > _RECENT_ENDS:
            self._recent.popitem(last=False)


def _outcome(change: Change, entry: Entry) -> Wanted | None:
    """What a decision makes of one of its dataset's copies, if anything."""
    is_named = entry.place == change.copied
    if change.type in ("materialize", "prefetch"):
        return "present" if is_named else None
    is_forbidden = change.reason == "policy_changed" and entry.place.region == change.region
    if change.reason == "expired" or (is_forbidden and (is_named or entry.wanted == "stale")):
        return "absent"
    if is_named or (change.type == "invalidate" and entry.place.version == change.version):
        is_dropped = entry.wanted == "absent" and entry.position > (0, 0)
        return "absent" if is_dropped else "stale"
    return None
