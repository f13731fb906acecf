"""Where work ran and copies of datasets lay, and under which rule of which policy."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from hcrs_streams.audit.source import Source
from hcrs_streams.engine import snapshot
from hcrs_streams.events.codec import Json, Spec
from hcrs_streams.events.policy import Classification
from hcrs_streams.events.quantities import HOUR_MS
from hcrs_streams.events.reasons import Released
from hcrs_streams.pipeline.recovery import Replayer
from hcrs_streams.policy import checks
from hcrs_streams.policy.catalog import Copy, Listing
from hcrs_streams.policy.hosts import NEVER_MS, REGION, Workload

NEXT_POLICY, RECLASSIFIED, INVALIDATED = "next_policy", "reclassified", "invalidated"


@dataclass(frozen=True)
class Question:
    """Tags and regions are in lower case. What is None does not narrow the answer."""

    period: range
    classification: str | None = None
    tenant: str | None = None
    region: str | None = None


@dataclass
class Answer:
    """A stay is one allocation or copy under one set of rules. Times are in ms; `end` is None while it lasts."""

    stays: list[Json] = field(default_factory=list)
    known_tags: set[str] = field(default_factory=set)
    known_regions: set[str] = field(default_factory=set)
    known_tenants: set[str] = field(default_factory=set)
    end_ms: int = 0
    # Where a cell's history starts within the period, because what came before is archived.
    starts_ms: list[int] = field(default_factory=list)


def rule_words(name: str, rule: Classification) -> str:
    def any_of(noun: str, names: tuple[str, ...] | None) -> list[str]:
        return [] if names is None else [f"{noun} {' or '.join(names) or '(none allowed)'}"]

    terms = [
        *any_of("jurisdiction", rule.jurisdictions and tuple(map(str.upper, rule.jurisdictions))),
        *(f"certification {certification}" for certification in rule.certifications),
        *any_of("provider", rule.providers),
        *any_of("zone", rule.zones),
    ]
    return f"{name}: {' and '.join(terms) or 'anywhere'}"


def _copy_key(*parts: str) -> str:
    return "\t".join(parts)


class _Tracker(Replayer):
    def __init__(self, cell: int, question: Question, answer: Answer) -> None:
        super().__init__(cell)
        self._question, self._answer = question, answer
        # By allocation or copy: its stay, the policy as it was recorded, and its class with its tags then.
        self._open: dict[str, tuple[Json, bytes, Spec, tuple[str, ...]]] = {}
        self._dataset_tags: dict[str, tuple[str, ...]] = {}
        # Those of each allocation's latest stay, which may have ended by the time of an alert.
        self._alerts: dict[str, list[str]] = {}
        self._rules_changed = False

    def on_snapshot(self, opening: Json, rows: Iterator[snapshot.Row]) -> None:
        if not self.state.now_ms:
            super().on_snapshot(opening, rows)
            self._rules_changed = True
            self._dataset_tags = {n: d.dataset.classifications for n, d in self.state.world.datasets.items()}
            if self.state.now_ms >= self._question.period.start:
                self._answer.starts_ms.append(self.state.now_ms)

    def on_record(self, record: Json, line: bytes) -> None:
        kind = record["type"]
        if kind == "round":
            self.on_commit()
        name = f"{record['tenant']}/{record['id']}" if kind == "dataset" else ""
        reader = self.state.workload_of(record) if kind == "release" and self.state.world.datasets else None
        read = reader and reader.reads
        super().on_record(record, line)
        if kind == "allocation":
            self._begin_work(self.state.workload_of(record))
        elif kind == "materialize":
            listing = self.state.world.datasets[f"{record['tenant']}/{record['dataset']}"]
            self._begin_copy(listing, listing.copy)
        elif kind in ("invalidate", "drop"):
            listing = self.state.world.datasets[f"{record['tenant']}/{record['dataset']}"]
            copy = Copy(record["region"], record["tier"], record["version"])
            self._end_copy(listing, copy, record.get("reason", INVALIDATED))
        elif kind == "delist":
            self._end_former_copies(f"{record['tenant']}/{record['dataset']}")
        elif kind == "dataset":
            tags = self.state.world.datasets[name].dataset.classifications
            self._rules_changed |= self._dataset_tags.get(name, tags) != tags
            self._dataset_tags[name] = tags
        elif kind == "release":
            self._end(record["allocation"], record["reason"])
            if reader and read and (held := self.state.world.dataset_of(reader.spec)) and held.copy != read:
                self._end_copy(
                    held, read, Released.MOVED if read.version == held.dataset.version else INVALIDATED
                )
        elif kind == "policy":
            self._rules_changed = True
        elif kind == "alert" and self.state.now_ms in self._question.period:
            alerts = self._alerts.get(record.get("allocation", ""))
            if alerts is not None:
                alerts.append(f"{record['reason']} on {record['host']}")

    def on_commit(self) -> None:
        """Only work that outlasts the round of a new policy has run under it."""
        if not self._rules_changed:
            return
        world, self._rules_changed = self.state.world, False
        self._answer.known_tags.update(world.tags)
        for key, (_, raw, spec, tags) in list(self._open.items()):
            if raw != world.policy_raw or tags != world.tags_of(spec):
                self._end(key, RECLASSIFIED if raw == world.policy_raw else NEXT_POLICY)
        for workload in (*self.state.workloads.values(), *self.state.leaving.values()):
            self._begin_work(workload)
        for listing in world.datasets.values():
            for copy in (listing.copy, *(reader.reads for reader in self.state.running_readers(listing))):
                self._begin_copy(listing, copy)

    def _begin_work(self, workload: Workload) -> None:
        if (host := workload.host) and workload.allocation:
            what = {"workload": workload.id, "allocation": workload.allocation, "host": host.name}
            self._begin(workload.allocation, workload.spec, host.family[REGION], what)

    def _begin_copy(self, listing: Listing, copy: Copy | None) -> None:
        if copy:
            what = {"dataset": listing.dataset.id, "version": copy.version, "tier": copy.tier}
            self._begin(_copy_key(listing.name, *copy), listing.spec, copy.region, what)

    def _end_copy(self, listing: Listing, copy: Copy, reason: str) -> None:
        """One that is superseded lies where it is for as long as work reads it."""
        is_read = any(reader.reads == copy for reader in self.state.running_readers(listing))
        if not (is_read and reason in (Released.MOVED, INVALIDATED)):
            self._end(_copy_key(listing.name, *copy), str(reason))

    def _end_former_copies(self, name: str) -> None:
        for reader in (w for host in self.state.hosts_reading(name) for w in host.work.values()):
            if reader.reads:
                self._end(_copy_key(name, *reader.reads), str(Released.EXPIRED))

    def _begin(self, key: str, spec: Spec, region: str, what: Json) -> None:
        world, asked = self.state.world, self._question
        tags, tenant = world.tags_of(spec), spec.tenant
        self._answer.known_tenants.add(tenant)
        if (
            key in self._open
            or self.state.now_ms >= asked.period.stop
            or asked.classification not in (None, *tags)
            or asked.tenant not in (None, tenant)
            or asked.region not in (None, region)
        ):
            return
        source, rules = world.policy.source, [rule_words(*world.tags[tag]) for tag in tags]
        rules += [f"guardrail {name}" for name in world.policy.guardrails]
        stay: Json = {
            "start": self.state.now_ms,
            "end": None,
            "ended_by": None,
            "tenant": tenant,
            **dict.fromkeys(["workload", "allocation", "host", "dataset", "version", "tier"]),
            "region": region,
            "jurisdictions": " ".join(world.region(region).jurisdictions).upper(),
            "rule": "; ".join(rules),
            "policy_version": world.policy.version,
            "commit": source and source.commit,
            "author": source and source.author,
            "alerts": ["data_outside_zone"] * checks.data_is_outside(world, spec),
            "cell": world.cell,
        }
        self._open[key], self._alerts[key] = (stay | what, world.policy_raw, spec, tags), stay["alerts"]

    def _end(self, allocation: str, reason: str | None) -> None:
        if allocation not in self._open:
            return
        (stay, *_), period, now_ms = self._open.pop(allocation), self._question.period, self.state.now_ms
        if stay["start"] in period or now_ms > period.start or not reason:
            held_ms = min(now_ms, period.stop) - max(stay["start"], period.start)
            stay |= {"end": reason and now_ms, "ended_by": reason, "hours": max(0, held_ms) / HOUR_MS}
            self._answer.stays.append(stay)
        else:
            del self._alerts[allocation]

    def finish(self) -> None:
        """What is live at the last round goes on into a later period, unless its lease ends first."""
        state, answer = self.state, self._answer
        answer.end_ms = max(answer.end_ms, state.now_ms)
        answer.known_regions |= {*state.world.regions_seen, *state.world.policy.regions}
        for key, (stay, *_) in list(self._open.items()):
            held = state.allocated(key) or state.world.datasets[f"{stay['tenant']}/{stay['dataset']}"]
            if (held.expires_ms or NEVER_MS) > self._question.period.start or stay[
                "start"
            ] in self._question.period:
                self._end(key, None)


def stays(sources: list[Source], question: Question) -> Answer:
    answer = Answer()
    for source in sources:
        tracker = _Tracker(source.cell, question, answer)
        tracker.replay(source.commits())
        tracker.finish()
    for stay in answer.stays:
        stay["alerts"] = "; ".join(stay["alerts"])
    answer.stays.sort(key=lambda stay: (stay["start"], stay["tenant"], stay["workload"] or ""))
    return answer


GROUPED_BY = ("region", "jurisdictions", "rule", "policy_version", "commit", "author")


def summarize(found: list[Json]) -> list[Json]:
    """A row for each region, rule and policy, in the order of their first use."""
    groups: defaultdict[tuple[str, ...], list[Json]] = defaultdict(list)
    for stay in found:
        groups[tuple(stay[name] for name in GROUPED_BY)].append(stay)
    return [dict(zip(GROUPED_BY, key, strict=True)) | _sums(group) for key, group in groups.items()]


def _sums(group: list[Json]) -> Json:
    work, copies = ([stay for stay in group if stay[kind]] for kind in ("workload", "dataset"))
    return {
        "workloads": len({(stay["tenant"], stay["workload"]) for stay in work}),
        "hours": sum(stay["hours"] for stay in work),
        "datasets": len({(stay["tenant"], stay["dataset"]) for stay in copies}),
        "dataset_hours": sum(stay["hours"] for stay in copies),
        "with_alerts": len({(s["tenant"], s["allocation"], s["dataset"]) for s in group if s["alerts"]}),
    }
