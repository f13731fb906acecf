"""The part of a cell's state that is about datasets, warm capacity, and the levels that are forecast."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from hcrs_streams.engine.inventory import Inventory
from hcrs_streams.engine.lines import tally
from hcrs_streams.engine.timers import Timers
from hcrs_streams.events.codec import Input, Json, Spec
from hcrs_streams.events.models import CPU
from hcrs_streams.events.quantities import HOUR_MS
from hcrs_streams.events.reports import Forecast
from hcrs_streams.forecast.series import Levels
from hcrs_streams.forecast.warmth import MAX_CLASSES, Wanted, Warmth
from hcrs_streams.policy import prices
from hcrs_streams.policy.catalog import Copy, Listing, spec_of_dataset
from hcrs_streams.policy.hosts import Host, Workload

OPERATING_SYSTEMS = ("linux", "windows")
RENTED = "rented"
_COLD = Wanted({}, None)
# A peak is an hour that is forecast this many times the mean, and its prefetch comes this long before.
PEAK, PREFETCH_LEAD_MS = 1.5, 900_000


class Holdings(Inventory):
    """The levels are millicores in use, by operating system (`cpu/`), near each dataset (`io/`), and `rented`."""

    def __init__(self, cell: int) -> None:
        super().__init__(cell)
        self.levels = Levels()
        self.warmth = Warmth()
        self.warm_classes: dict[str, Spec] = {}
        # How many live workloads ask to be near each dataset, where they run, and each tenant's count of datasets.
        self.readers: Counter[str] = Counter()
        self._reading: dict[str, Counter[Host]] = {}
        self.datasets_by_tenant: Counter[str] = Counter()
        self.data_timers: Timers[Listing] = Timers()
        # Whether something that work can ask to be near has come, gone or moved since that work was tried.
        self.anchors_moved = False

    def _running(self) -> list[Spec]:
        return [workload.spec for host in self.hosts.values() for workload in host.work.values()]

    def choose_levels(self) -> None:
        """Only those that the policy has a use for are kept."""
        for os in OPERATING_SYSTEMS:
            if self.world.policy.os_balance:
                used = sum(spec.need[CPU] for spec in self._running() if spec.terms.os == os)
                self.levels.start(f"cpu/{os}", self.now_ms, used)
            else:
                self.levels.stop(f"cpu/{os}")
        if self.world.policy.warm:
            rented = (host.used[CPU] for host in self.hosts.values() if host.rented_ms is not None)
            self.levels.start(RENTED, self.now_ms, sum(rented))
        else:
            self.levels.stop(RENTED)

    def note_warmth(self, spec: Spec, host: Host, starts: bool) -> None:
        if not (rules := self.world.policy.warm) or host.rented_ms is None:
            return
        if not starts:
            self.warmth.ended(spec.key, self.now_ms)
            return
        copies = min(room // need for room, need in zip(host.capacity, spec.need, strict=True) if need)
        self.warmth.started(spec.key, self.now_ms, rules.boot_time, copies, spec.need[CPU])
        self.warmth.note_rent(spec.key, host.price, len(host.work) == 1)
        self.warm_classes[spec.key] = self.warm_classes.pop(spec.key, spec)
        if len(self.warm_classes) > MAX_CLASSES:
            del self.warm_classes[next(iter(self.warm_classes))]

    def wanted_warm(self) -> Wanted:
        if not (rules := self.world.policy.warm):
            return _COLD
        # By the hour's peak, or else each burst of other work would return instances that its end rents again.
        level = self.levels[RENTED].highest_since((self.now_ms + rules.boot_time) // HOUR_MS * HOUR_MS)
        return self.warmth.wanted(self.now_ms, rules.boot_time, self.levels.forecasts.get(RENTED), level)

    def count_levels(self, spec: Spec, host: Host, sign: int) -> None:
        terms, cpu = spec.terms, sign * spec.need[CPU]
        if host.rented_ms is not None:
            self.levels.change(RENTED, self.now_ms, cpu)
        self.levels.change(f"cpu/{terms.os}", self.now_ms, cpu)
        if terms.near and terms.near.dataset:
            self.levels.change(f"io/{spec.tenant}/{terms.near.dataset}", self.now_ms, cpu)

    def note_forecast(self, forecast: Forecast) -> None:
        if forecast.series in self.levels:
            self.levels.forecasts[forecast.series] = forecast
            kind, _, name = forecast.series.partition("/")
            if kind == "io":
                self._plan_prefetch(self.world.datasets[name])

    def set_anchor(self, name: str, region: str | None) -> None:
        anchors = self.world.anchors
        if anchors.get(name) != region:
            anchors.pop(name, None)
            anchors |= {name: region} if region else {}
            self._anchors_changed(True)

    def _anchors_changed(self, is_awaited: bool) -> None:
        self.anchors_moved |= is_awaited
        self.world.rules_changed()

    def list_dataset(self, given: Input) -> None:
        lease = given.event.lease
        listing = Listing(given, spec_of_dataset(given.event), lease and self.now_ms + lease)
        if former := self.world.datasets.get(listing.name):
            listing = replace(former, given=given, spec=listing.spec, expires_ms=listing.expires_ms)
            self._time(former, start=False)
        self.add_listing(listing)
        self._price_copy(listing)
        if not former:
            readers = sum(workload.spec.need[CPU] for workload in self.running_readers(listing))
            self.levels.start(f"io/{listing.name}", self.now_ms, readers)

    def add_listing(self, listing: Listing) -> None:
        self.datasets_by_tenant[listing.dataset.tenant] += listing.name not in self.world.datasets
        self.world.datasets[listing.name] = listing
        self._time(listing, start=True)
        self._anchors_changed(listing.name in self.readers)

    def count_reader(self, spec: Spec, host: Host, sign: int) -> None:
        if spec.terms.near and spec.terms.near.dataset:
            name = f"{spec.tenant}/{spec.terms.near.dataset}"
            tally(self._reading.setdefault(name, Counter()), host, sign)
            if not self._reading[name]:
                del self._reading[name]

    def hosts_reading(self, name: str) -> list[Host]:
        return sorted(self._reading.get(name, ()), key=lambda host: host.serial)

    def running_readers(self, listing: Listing) -> Iterator[Workload]:
        work = (workload for host in self.hosts_reading(listing.name) for workload in host.work.values())
        return (workload for workload in work if self.world.dataset_of(workload.spec) is listing)

    def note_copy(self, record: Json) -> None:
        listing, kind = self.world.datasets[f"{record['tenant']}/{record['dataset']}"], record["type"]
        if kind in ("prefetch", "skip_prefetch"):
            self._plan_prefetch(listing)
            return
        if kind == "materialize":
            self._replace_copy(listing, Copy(record["region"], record["tier"], record["version"]))
        elif kind == "drop" and listing.copy == (record["region"], record["tier"], record["version"]):
            self._replace_copy(listing, None)
        elif kind == "delist":
            self._time(listing, start=False)
            self.levels.stop(f"io/{listing.name}")
            del self.world.datasets[listing.name]
            tally(self.datasets_by_tenant, listing.dataset.tenant, -1)
        self._anchors_changed(listing.name in self.readers)

    def _replace_copy(self, listing: Listing, copy: Copy | None) -> None:
        """The rest of the old copy's minimum stay and the new one's transfer are billed at once."""
        self.bill.totals["storage"] += listing.owed(self.now_ms)
        listing.copy, listing.paid_until_ms, listing.keeping = copy, 0, 0
        self.charge_copy(listing, 0)
        if copy:
            self.bill.totals["storage"] += prices.transfer(self.world, listing.dataset, copy.region) * HOUR_MS
            listing.paid_until_ms = self.now_ms + self.world.storage[copy[:2]].event.minimum_stay
            self._price_copy(listing)

    def _price_copy(self, listing: Listing) -> None:
        if listing.copy and listing.copy.version == listing.dataset.version:
            tier = self.world.storage[listing.copy[:2]].event
            listing.keeping = prices.keeping_rate(listing.dataset, tier)
            self.charge_copy(listing, listing.keeping + prices.reading_rate(listing.dataset, tier))

    def charge_copy(self, listing: Listing, cost: int) -> None:
        self.bill.copies += cost - listing.cost
        listing.cost = cost

    def _time(self, listing: Listing, start: bool) -> None:
        for at_ms in {listing.expires_ms, listing.prefetch_ms}:
            if at_ms is not None:
                (self.data_timers.add if start else self.data_timers.cancel)(at_ms, listing)

    def _plan_prefetch(self, listing: Listing) -> None:
        forecast = self.levels.forecasts[f"io/{listing.name}"]
        high = [level > PEAK * fmean(forecast.mean) for level in forecast.mean]
        rises = (hour for hour, is_high in enumerate(high) if is_high and not (hour and high[hour - 1]))
        instants = (forecast.start_ms + hour * HOUR_MS - PREFETCH_LEAD_MS for hour in rises)
        self._time(listing, start=False)
        listing.prefetch_ms = next((at_ms for at_ms in instants if at_ms > self.now_ms), None)
        self._time(listing, start=True)
