"""What a ledger's history used: cores by the hour, and instances of each type by the millisecond."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from hcrs_streams.audit.meter import Meter
from hcrs_streams.audit.source import Source
from hcrs_streams.engine import snapshot
from hcrs_streams.errors import BadInput
from hcrs_streams.events.codec import Json
from hcrs_streams.events.models import CPU, NOTHING, Offer, OfferKey
from hcrs_streams.events.quantities import HOUR_MS
from hcrs_streams.policy import prices
from hcrs_streams.policy.hosts import PURCHASE, Host
from hcrs_streams.policy.world import World

# Region, instance type and operating system: what a reservation is for.
Kind = tuple[str, str, str]


def kind_of(key: OfferKey) -> Kind:
    return key[0], key[2], key[4]


@dataclass
class Rented:
    """The on-demand and reserved instances of one kind."""

    # By time, the change in their number.
    steps: Counter[int] = field(default_factory=Counter)
    # The same for what owned licences take off their hourly price.
    licence_steps: Counter[int] = field(default_factory=Counter)
    # The most that work held on one of them.
    peak: tuple[int, ...] = NOTHING
    # Whether any of them sent heartbeats while use was reported.
    is_measured: bool = False


def time_at_each_level(steps: Counter[int], period: range) -> Counter[int]:
    times: Counter[int] = Counter()
    level, since_ms = 0, period.start
    for at_ms, change in [*sorted(steps.items()), (period.stop, 0)]:
        at_ms = min(max(at_ms, period.start), period.stop)
        times[level] += at_ms - since_ms
        level, since_ms = level + change, at_ms
    return +times


@dataclass
class Use:
    worlds: list[World] = field(default_factory=list)
    start_ms: int = 2**62
    end_ms: int = 0
    # By the start of the hour.
    cores: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    cpu_reported: Counter[int] = field(default_factory=Counter)
    cpu_held: Counter[int] = field(default_factory=Counter)
    rented: defaultdict[Kind, Rented] = field(default_factory=lambda: defaultdict(Rented))

    @property
    def busiest_share(self) -> float:
        """How much of the CPU that work held was in use, in the hour when that was most."""
        return min(1, max((self.cpu_reported[at] / held for at, held in self.cpu_held.items()), default=1))


class _UseMeter(Meter):
    def __init__(self, cell: int, use: Use) -> None:
        super().__init__(cell)
        self._use = use
        self._licences: dict[str, int] = {}

    def _note(self, host: Host, change: int = 0) -> Rented | None:
        if host.family[PURCHASE] not in ("on_demand", "reserved"):
            return None
        rented = self._use.rented[kind_of(host.offer_key)]
        rented.peak = tuple(map(max, rented.peak, host.used))
        if change:
            rented.steps[self.state.now_ms] += change
            if change > 0 and host.benefit_cores and isinstance(host.machine, Offer):
                self._licences[host.name] = prices.quote(self.state.world, host.machine).licence
            rented.licence_steps[self.state.now_ms] += change * self._licences.get(host.name, 0)
        return rented

    def on_snapshot(self, opening: Json, rows: Iterator[snapshot.Row]) -> None:
        is_first = not self.hours
        super().on_snapshot(opening, rows)
        for host in self.state.hosts.values() if is_first else ():
            self._note(host, 1)

    def on_record(self, record: Json, line: bytes) -> None:
        kind, hosts = record["type"], self.state.hosts
        if kind == "deprovision" and "stray" not in record:
            self._note(hosts[record["host"]], -1)
        super().on_record(record, line)
        if kind in ("provision", "allocation"):
            self._note(hosts[record["host"]], kind == "provision")
        elif kind == "heartbeats" and record["usage"]["cpu"]:
            beating = [host for host in hosts.values() if host.beating and host.used[CPU]]
            for host in beating:
                hour_ms = self.state.now_ms // HOUR_MS * HOUR_MS
                self._use.cpu_held[hour_ms] += host.used[CPU]
                if rented := self._note(host):
                    rented.is_measured = True
            if beating:
                self._use.cpu_reported[hour_ms] += int(record["usage"]["cpu"])


def read_use(sources: Iterable[Source]) -> Use:
    """A cell that has been quiet since its last round is taken to hold what it held then."""
    use, meters = Use(), []
    for source in sources:
        meter = _UseMeter(source.cell, use)
        meter.replay(source.commits())
        meters += [meter] * bool(meter.hours)
    if not meters:
        raise BadInput("the ledger holds no history to forecast from")
    use.start_ms = min(meter.began_ms for meter in meters)
    use.end_ms = max(meter.state.now_ms for meter in meters)
    for meter in meters:
        meter.on_record({"type": "round", "time_ms": use.end_ms}, b"")
        meter.finish()
        use.worlds.append(meter.state.world)
        for hour_ms, tally in meter.hours.items():
            use.cores[hour_ms] += tally.core_hours
    return use
