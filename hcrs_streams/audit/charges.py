"""Splits each day's bill among the workloads that caused it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hcrs_streams.audit.meter import Meter, total
from hcrs_streams.engine import snapshot
from hcrs_streams.events.codec import Json
from hcrs_streams.events.models import CPU, STORAGE
from hcrs_streams.events.quantities import DAY_MS, HOUR_MS, MICRO, MILLI
from hcrs_streams.policy import prices
from hcrs_streams.policy.catalog import Listing
from hcrs_streams.policy.hosts import ATTACHED_STORAGE, Host
from hcrs_streams.policy.world import World


class Item(NamedTuple):
    """What is charged for: compute, egress or storage; or idle or prepaid, which no tenant caused."""

    kind: str
    host: str = ""
    region: str = ""
    purchase: str = ""
    instance_type: str = ""
    tenant: str = ""
    workload: str = ""
    classifications: tuple[str, ...] = ()


class Charge(NamedTuple):
    item: Item
    usd: float
    # Core-hours of compute, gigabytes of egress, GiB-hours of storage, hours of an idle instance.
    quantity: float


# An item with its micro-dollars and its quantity, an hour.
_Rate = tuple[Item, float, float]
# No host has this name.
_COPIES = ""


def _rates(world: World, host: Host) -> Iterator[_Rate]:
    """A host's price is split by the weights that give allocations their `cost_per_hour`."""
    region, rented = host.family[0], host.rented_ms is not None
    machine = (host.name, region, host.family[4], host.offer_key[2] if rented else "")
    if rented and not host.work:
        yield Item("idle", *machine), host.price, 1
    weights = [host.weight(workload.spec.need) for workload in host.work.values()]
    price = host.price / (sum(weights) or 1)
    for workload, weight in zip(host.work.values(), weights, strict=True):
        spec = workload.spec
        tags = tuple(world.tag_names(spec))
        owner = (*machine, spec.tenant, workload.id, tags)
        yield Item("compute", *owner), price * weight, spec.need[CPU] / MILLI
        if (data := spec.terms.data) and data.mb_per_hour and data.region != region:
            gigabytes = data.mb_per_hour / MILLI
            yield Item("egress", *owner), gigabytes * world.egress_per_gb(data.region, region), gigabytes
        if (size := spec.need[STORAGE]) and host.capacity[STORAGE] == ATTACHED_STORAGE:
            yield Item("storage", *owner), prices.storage_rate(world, size), size / 2**30


def _copy_item(world: World, listing: Listing, region: str, tier: str) -> Item:
    """A dataset stands in the place of a workload, and its tier in that of an instance type."""
    dataset, tags = listing.dataset, tuple(world.tag_names(listing.spec))
    return Item("storage", "", region, "dataset", tier, dataset.tenant, dataset.id, tags)


def _copy_rates(world: World) -> Iterator[_Rate]:
    for listing in world.datasets.values():
        if copy := listing.copy:
            yield _copy_item(world, listing, *copy[:2]), listing.cost, listing.dataset.size / 2**30


class ChargeMeter(Meter):
    """Gives `on_day` each day's start and charges, so that no more than a day's are held."""

    def __init__(self, cell: int, on_day: Callable[[int, list[Charge]], None]) -> None:
        super().__init__(cell)
        self._on_day = on_day
        # By host: the rates that have held since a time.
        self._open: dict[str, tuple[int, list[_Rate]]] = {}
        self._sums: defaultdict[Item, list[float]] = defaultdict(lambda: [0, 0])
        self._all_changed = self._is_last_hour = False

    def on_snapshot(self, opening: Json, rows: Iterator[snapshot.Row]) -> None:
        self._all_changed |= not self.hours
        super().on_snapshot(opening, rows)

    def on_record(self, record: Json, line: bytes) -> None:
        kind, state = record["type"], self.state
        if kind == "round":
            self._settle()
        self._all_changed |= kind in ("policy", "egress", "dataset", "delist", "materialize", "drop")
        if kind == "deprovision" and "stray" not in record:
            host, billed = state.hosts[record["host"]], state.bill.totals["cloud"]
            super().on_record(record, line)
            if rest_of_minimum := state.bill.totals["cloud"] - billed:
                item, _, _ = next(_rates(state.world, host))
                self._sums[item][0] += rest_of_minimum / (HOUR_MS * MICRO)
        elif kind in ("materialize", "drop"):
            listing = state.world.datasets[f"{record['tenant']}/{record['dataset']}"]
            old, owed, billed = listing.copy, listing.owed(state.now_ms), state.bill.totals["storage"]
            super().on_record(record, line)
            transfer = state.bill.totals["storage"] - billed - owed
            for copy, at_once in ((old, owed), (listing.copy, transfer)) if listing.copy != old else ():
                if copy and at_once:
                    self._sums[_copy_item(state.world, listing, *copy[:2])][0] += at_once / (HOUR_MS * MICRO)
        else:
            super().on_record(record, line)

    def _settle(self) -> None:
        """Charge the hosts that have changed at their former rates, and note their new ones."""
        world, now_ms = self.state.world, self.state.now_ms
        for name in [
            *world.touched_hosts | (world.hosts if self._all_changed else {}),
            *[_COPIES] * self._all_changed,
        ]:
            since_ms, rates = self._open.pop(name, (now_ms, []))
            hours = (now_ms - since_ms) / HOUR_MS
            for item, price, quantity in rates if hours else ():
                sums = self._sums[item]
                sums[0] += price * hours / MICRO
                sums[1] += quantity * hours
            if name in world.hosts:
                self._open[name] = (now_ms, list(_rates(world, world.hosts[name])))
            elif name == _COPIES:
                self._open[name] = (now_ms, list(_copy_rates(world)))
        self._all_changed = False

    def close_hour(self, hour_ms: int) -> None:
        super().close_hour(hour_ms)
        if self._is_last_hour or not (hour_ms + HOUR_MS) % DAY_MS:
            self._close_day(hour_ms - hour_ms % DAY_MS)

    def _close_day(self, day_ms: int) -> None:
        self._all_changed = True
        self._settle()
        charges = [Charge(item, *sums) for item, sums in sorted(self._sums.items())]
        self._sums.clear()
        day = total(self.hours[at] for at in range(day_ms, day_ms + DAY_MS, HOUR_MS) if at in self.hours)
        if day.usd["prepaid"]:
            # Work pays its host's own price, which leaves what was prepaid and unused, less its discount.
            rest = day.dollars - sum(charge.usd for charge in charges)
            charges.append(Charge(Item("prepaid"), rest, 0))
        self._on_day(day_ms, charges)

    def finish(self) -> None:
        self._is_last_hour = True
        super().finish()
