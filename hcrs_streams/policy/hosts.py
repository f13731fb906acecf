"""Hosts and the workloads on them, as the rules see them."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import orjson

from hcrs_streams.events.codec import Json, Spec
from hcrs_streams.events.fields import label_text
from hcrs_streams.events.models import GPU, NOTHING, Machine, Node, Offer, OfferKey, Timing, Vector
from hcrs_streams.events.quantities import MICRO, MILLI
from hcrs_streams.policy.catalog import Copy

# All that the fixed rules ask of a machine: region, operating system, architecture, GPU model, purchase,
# zone, and as JSON those of its labels that some selector names.
Family = tuple[str, str, str, str, str, str, str]
REGION, PURCHASE, ZONE, LABELS = 0, 4, 5, 6
OWNED = "owned"
# The storage of an instance whose offer states none: volumes are attached, and billed.
ATTACHED_STORAGE = 2**60
NEVER_MS = 2**53


def family_of(machine: Machine, selector_keys: Collection[str]) -> Family:
    purchase = machine.purchase if isinstance(machine, Offer) else OWNED
    labels = {key: label_text(value) for key, value in (machine.labels or {}).items() if key in selector_keys}
    text = orjson.dumps(labels, option=orjson.OPT_SORT_KEYS).decode() if labels else "{}"
    return (
        machine.region,
        machine.os,
        machine.arch,
        machine.gpu_model or "",
        purchase,
        machine.zone or "",
        text,
    )


def domain_of(over: str, host: str, family: Family) -> str:
    """What a spread counts replicas by. Machines with no zone share one for their region."""
    return (
        host if over == "host" else family[REGION] if over == "region" else f"{family[REGION]}/{family[ZONE]}"
    )


def lease_end(spec: Spec, now_ms: int) -> int:
    return now_ms + spec.lease_ms if spec.lease_ms else NEVER_MS


def provider_of(region: str) -> str:
    return region.partition("/")[0]


@dataclass(slots=True, eq=False)
class Job:
    """The live replicas of a manifest with a `count`, and where those that run are, or may fall back to."""

    replicas: dict[int, "Workload"] = field(default_factory=dict)
    regions: Counter[str] = field(default_factory=Counter)
    domains: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True, eq=False)
class Workload:
    """A manifest, or one replica of it, from its arrival to its end. It waits while `host` is None."""

    key: str
    id: str
    spec: Spec
    fingerprint: str
    request_id: str | None
    run: Json | None
    labels: Json | None
    timing: Timing | None
    serial: int
    since_ms: int
    job: Job | None = None
    replica: int | None = None
    renewals: tuple[str, ...] = ()
    due_ms: int | None = None
    # While it waits: its line of the queue (none before `not_before`), and the node reserved for it.
    line: str | None = None
    reason: str | None = None
    wake_ms: int | None = None
    booked: "Host | None" = None
    # Micro-dollars an hour: its charge to a budget while it runs, or the rent that it declined while it waits.
    cost: int = 0
    # While it runs. `site` is its host's family when it started.
    allocation: str | None = None
    host: "Host | None" = None
    site: Family | None = None
    gpus: tuple[int, ...] = ()
    # The copy of a dataset that its allocation names.
    reads: Copy | None = None
    priority: int = 0
    expires_ms: int | None = None
    token_ms: int = 0
    expected_ms: int = 0
    # What its agent has said, and how often it has been refused or has failed to move.
    started_ms: int = 0
    endpoint: str | None = None
    refusals: int = 0
    failed_moves: int = 0
    # Its latest reports: the time, the requests, and those of them that were too slow.
    window: tuple[tuple[int, int, int], ...] = ()
    moved_ms: int = 0
    moves: int = 0
    # It was moved for its latency, so no saving moves it again.
    is_pinned: bool = False
    # During a move its former allocation is a copy that `is_leaving`, and each is the other's `twin`.
    twin: "Workload | None" = None
    is_leaving: bool = False
    # The domain of its spread that such a copy keeps free, unless its twin is there too.
    kept_domain: str | None = None

    @property
    def placed_ms(self) -> int:
        """Since when it has been on its host. `since_ms` outlasts a move."""
        return max(self.since_ms, self.moved_ms)

    @property
    def held_until_ms(self) -> int:
        """If a move fails, the copy that was leaving takes over its twin's lease."""
        return (self.twin if self.is_leaving and self.twin else self).expires_ms or NEVER_MS

    def lease_end_ms(self, now_ms: int) -> int:
        """Of an allocation that it would get now. A move keeps the end that it has."""
        return self.expires_ms or NEVER_MS if self.host else lease_end(self.spec, now_ms)

    def remaining_ms(self, now_ms: int) -> int:
        """How long it is expected to run on. Work that has outlived its estimate gets a part of its age."""
        if self.is_leaving:
            return 0
        age_ms = now_ms - self.since_ms
        left_ms = max(self.expected_ms - age_ms, max(self.expected_ms, age_ms) * 3 // 10)
        return min(left_ms, (self.expires_ms or NEVER_MS) - now_ms)

    @property
    def name(self) -> str:
        return f"{self.spec.tenant}/{self.id}"

    @property
    def domain(self) -> str:
        """Of running work that has a spread."""
        assert self.spec.terms.spread and self.host and self.site
        return domain_of(self.spec.terms.spread.over, self.host.name, self.site)

    @property
    def peers(self) -> list["Workload"]:
        """All the live replicas of its manifest, itself included."""
        return list(self.job.replicas.values()) if self.job else [self]

    @property
    def latest_start_ms(self) -> int | None:
        deadline = self.timing.deadline if self.timing else None
        return None if deadline is None else deadline - (self.spec.lease_ms or 0)

    @property
    def simulated_end_ms(self) -> int:
        """When `runs_for` completes it. Nothing that chooses between workloads or places may read this."""
        runs_for = self.timing.runs_for if self.timing else None
        return NEVER_MS if runs_for is None else self.since_ms + max(1, runs_for)

    def standing_in(self, gpus: list[int], now_ms: int, priority: int) -> "Workload":
        """A copy as it would be if it started now, to put on a copy of a host."""
        return replace(self, gpus=tuple(gpus), expires_ms=self.lease_end_ms(now_ms), priority=priority)

    @property
    def claim(self) -> "Claim":
        """The window that a reservation asks for."""
        assert self.timing and self.timing.not_before is not None and self.spec.terms.lease
        return Claim(self.timing.not_before, self.timing.not_before + self.spec.terms.lease, self.spec)


class Claim(NamedTuple):
    """Room on a host that is promised from a later time. It takes GPUs whole."""

    start_ms: int
    end_ms: int
    spec: Spec


class Switching(NamedTuple):
    """A node on its way to another operating system: it drains, and then it boots."""

    os: str
    since_ms: int
    is_ordered: bool
    is_booting: bool = False


class Room(NamedTuple):
    """What a host will have free. Its GPU part counts only devices that nothing uses."""

    free: Vector
    named: Counter[str]
    tenants: set[str]
    devices_in_use: set[int]


def with_gpu(vector: Vector, gpu: int) -> Vector:
    return (vector[0], vector[1], vector[2], gpu)


def whole_gpus(need: Vector) -> Vector:
    return with_gpu(need, -(-need[GPU] // MILLI) * MILLI)


@dataclass(slots=True, eq=False)
class Host:
    """An owned node, or a rented instance if `rented_ms` is set. `price` is in micro-dollars an hour."""

    name: str
    serial: int
    machine: Node | Offer
    raw: bytes
    family: Family
    capacity: Vector
    price: int
    rented_ms: int | None = None
    benefit_cores: int = 0
    incarnation: int = 0
    beating: bool = False
    silent: bool = False
    # A node that belongs to another cell.
    foreign: bool = False
    # Set when another machine takes the name, until the work of the former one is released.
    replaced: bool = False
    external: Vector = NOTHING
    used: Vector = NOTHING
    gpu_used: dict[int, int] = field(default_factory=dict)
    tenants: dict[str, int] = field(default_factory=dict)
    named_used: dict[str, int] = field(default_factory=dict)
    work: dict[str, Workload] = field(default_factory=dict)
    booked: dict[str, Workload] = field(default_factory=dict)
    # An instance that has been reported ready.
    is_up: bool = False
    provider_id: str | None = None
    # Set when it is known to be gone: the reason that its work is released with.
    ended: str = ""
    is_paused: bool = False
    switch: Switching | None = None
    # The operating system and the manager that it last left, and when.
    former: tuple[str, str | None] | None = None
    switched_ms: int = 0
    # When work last came or went.
    changed_ms: int = 0

    @property
    def state(self) -> str:
        if self.silent or self.foreign or self.ended or (self.switch and self.switch.is_booting):
            return "down"
        stated = self.machine.state if self.machine.type == "node" else "ready"
        return "draining" if (self.switch or self.is_paused) and stated == "ready" else stated

    @property
    def is_standing(self) -> bool:
        """It is owned or prepaid, so it is there to be used even when it is empty."""
        return self.family[PURCHASE] in (OWNED, "reserved")

    @property
    def is_vacant(self) -> bool:
        """It is empty, or will be once its handovers have ended."""
        return all(workload.is_leaving for workload in self.work.values())

    @property
    def leased_until_ms(self) -> int:
        return max((workload.expires_ms or NEVER_MS for workload in self.work.values()), default=0)

    @property
    def cluster(self) -> str | None:
        return self.machine.cluster if self.machine.type == "node" else None

    @property
    def offer_key(self) -> OfferKey:
        assert isinstance(self.machine, Offer)
        return self.machine.key

    def named_free(self, name: str) -> int:
        return self.machine.resources.named.get(name, 0) - self.named_used.get(name, 0)

    def gpu_free(self) -> list[int]:
        """Thousandths free on each device. Others' GPUs are taken to be the last ones that we leave idle."""
        total = self.capacity[GPU]
        free = [min(total, MILLI) - self.gpu_used.get(device, 0) for device in range(-(-total // MILLI))]
        taken = self.external[GPU]
        if taken:
            for device in sorted(range(len(free)), key=lambda device: (-free[device], -device)):
                part = min(taken, free[device])
                free[device] -= part
                taken -= part
        return free

    def hold(self, workload: Workload, sign: int) -> None:
        """Count a workload in (+1) or out (-1)."""
        spec = workload.spec
        self.used = add(self.used, spec.need, sign)
        for device in workload.gpus:
            self.gpu_used[device] = self.gpu_used.get(device, 0) + sign * min(spec.need[GPU], MILLI)
        for name, amount in spec.named.items():
            self.named_used[name] = self.named_used.get(name, 0) + sign * amount
        if count := self.tenants.get(spec.tenant, 0) + sign:
            self.tenants[spec.tenant] = count
        else:
            del self.tenants[spec.tenant]
        if sign > 0:
            self.work[workload.key] = workload
        else:
            del self.work[workload.key]
            self.replaced = self.replaced and bool(self.work)

    def without(self, leaving: Iterable[Workload]) -> "Host":
        """A copy to try things on."""
        copy = replace(self, work=dict(self.work), booked=dict(self.booked), tenants=dict(self.tenants))
        copy.gpu_used, copy.named_used = dict(self.gpu_used), dict(self.named_used)
        for workload in leaving:
            copy.hold(workload, -1)
        return copy

    def room_at(self, at_ms: int, claims: Iterable[Claim]) -> Room:
        """If every lease runs to its end and every claim is taken up."""
        staying = [w for w in self.work.values() if w.held_until_ms > at_ms]
        coming = [claim.spec for claim in claims if claim.start_ms <= at_ms < claim.end_ms]
        devices = {device for workload in staying for device in workload.gpus}
        free, named = add(self.capacity, self.external, -1), Counter(self.machine.resources.named)
        specs = [*(workload.spec for workload in staying), *coming]
        for spec in specs:
            free = add(free, spec.need, -1)
            if spec.named:
                named.subtract(spec.named)
        gpus = whole_gpus(self.capacity)[GPU] - whole_gpus(self.external)[GPU] - MILLI * len(devices)
        gpus -= sum(whole_gpus(spec.need)[GPU] for spec in coming)
        return Room(with_gpu(free, gpus), named, {spec.tenant for spec in specs}, devices)

    def weight(self, load: Vector) -> int:
        """How much of this host a load is. Weights add up, so they can split the host's price."""
        cpu, memory, _, gpu = self.capacity
        return 1 + MICRO * load[0] // cpu + MICRO * load[1] // memory + (gpu and MICRO * load[GPU] // gpu)


def add(a: Vector, b: Vector, times: int = 1) -> Vector:
    return (a[0] + times * b[0], a[1] + times * b[1], a[2] + times * b[2], a[3] + times * b[3])
