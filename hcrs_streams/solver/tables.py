"""Keeps the solver's arrays in step with the world, and poses a round as a `Problem`."""

from collections.abc import Sequence

import numpy as np

from hcrs_streams.events.codec import Json, Spec
from hcrs_streams.events.models import OfferKey
from hcrs_streams.events.quantities import HOUR_MS, MICRO
from hcrs_streams.policy import prices
from hcrs_streams.policy.hosts import NEVER_MS, Claim, Host
from hcrs_streams.policy.world import World
from hcrs_streams.solver.catalog import Catalog
from hcrs_streams.solver.fleet import Fleet, Kind, Pool
from hcrs_streams.solver.layout import FAMILY, LIMIT, MIX, Array, Problem, new_sites
from hcrs_streams.solver.masks import Masks
from hcrs_streams.solver.search import SPARE_SITES

_READER = "solver"


class Tables:
    """Everything here can be derived from the state, so a restart changes no decision."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._basis = (world.policy, world.selector_keys, world.host_resources)
        self.masks = Masks(world)
        self.catalog = Catalog(world, self.masks)
        self.fleet = Fleet(world, self.masks)
        # `supply` holds the kinds of idle node, then the offers.
        self.kinds: list[Kind] = []
        self.offer_keys: list[OfferKey] = []
        self.supply = self._offers = new_sites(0, self.masks.dims)
        # The offers that have a limit, by their row among the offers.
        self.limited: dict[int, Pool] = {}
        self._families = np.zeros(0, FAMILY)
        self._idle_counts: list[int] = []
        self._outlook: Json | None = None
        self._mix = np.zeros(0, MIX)
        self._demand = np.zeros((0, 0, 3), np.int64)
        self._stamp = self._mix_stamp = 0
        world.changed_hosts(_READER)
        world.touched_offers = dict.fromkeys(world.offers)
        self.fleet.update(world.hosts.values())

    @property
    def is_current(self) -> bool:
        world = self.world
        return all(
            map(lambda a, b: a is b, self._basis, (world.policy, world.selector_keys, world.host_resources))
        )

    def sync(self, now_ms: int, outlook: Json, holds: dict[Host, list[Claim]]) -> None:
        world, fleet = self.world, self.fleet
        if is_news := outlook is not self._outlook:
            self._outlook = outlook
            fleet.set_shadows(
                {(tuple(f), tuple(size)): rents for f, size, rents in outlook.get("shadows", ())}
            )
        changed = world.changed_hosts(_READER)
        changed = [*fleet.rows, *world.hosts.values()] if changed is None else changed
        if holds != fleet.holds:
            changed += [host for host in (*holds, *fleet.holds) if holds.get(host) != fleet.holds.get(host)]
            fleet.holds = dict(holds)
        if changed:
            fleet.update(set(changed))
        if world.hears_instances:
            world.touched_offers.update(dict.fromkeys(world.pools.take_changed(now_ms)))
        if world.touched_offers:
            self.catalog.update(list(world.touched_offers), now_ms)
            world.touched_offers, fleet.kinds_changed = {}, True
            self._list_offers()
        if fleet.kinds_changed:
            self._stock()
        if is_news or fleet.kinds_changed or len(self._families) != len(self.masks.families):
            self._count_offers()
            if is_news or self._demand.shape[1] != len(self._families):
                self._spread_demand(outlook)
            fleet.counts_changed = True
        if fleet.counts_changed:
            self._families["hosts"][list(fleet.ready)] = list(fleet.ready.values())
            self._idle_counts = [len(fleet.idle[kind]) for kind in self.kinds]
        fleet.kinds_changed = fleet.counts_changed = False

    def _spread_demand(self, outlook: Json) -> None:
        numbers, groups = self.masks.families, self.masks.sharing.groups
        self._demand, mix = np.zeros((len(groups) + 1, len(numbers), 3), np.int64), list[tuple[float, ...]]()
        for tenant, family, sizes in outlook.get("demand", ()):
            if tuple(family) in numbers and (not tenant or tenant in groups):
                cores = round(sum(load for _, load, _ in sizes))
                self._demand[groups.get(tenant, 0), numbers[tuple(family)]] = (
                    len(mix),
                    len(mix) + len(sizes),
                    cores,
                )
                mix += [(load, worth, *outlook["sizes"][size]) for size, load, worth in sizes]
        self._mix = np.array(mix, MIX)
        self._mix_stamp += 1

    def _list_offers(self) -> None:
        world, self.offer_keys, self.limited = self.world, [], {}
        shelves = sorted(self.catalog.shelves.items())
        for family, shelf in shelves:
            for row, key in enumerate(shelf.keys[: shelf.limited], len(self.offer_keys)):
                self.limited[row] = (family, prices.quote(world, world.offers[key].event).capacity)
            self.offer_keys += shelf.keys
        self._offers = _joined([shelf.sites for _, shelf in shelves])

    def _count_offers(self) -> None:
        shelves = self.catalog.shelves
        numbers = [self.masks.families[family] for family in shelves]
        self._families = np.zeros(len(self.masks.families), FAMILY)
        self._families[numbers] = [(0, len(s.keys), s.outpriced, s.withdrawn) for s in shelves.values()]

    def _stock(self) -> None:
        fleet = self.fleet
        fleet.idle = {kind: hosts for kind, hosts in sorted(fleet.idle.items()) if hosts}
        self.kinds, examples = list(fleet.idle), [hosts[0] for hosts in fleet.idle.values()]
        nodes = fleet.describe(examples)
        fleet.write_room(nodes, list(range(len(nodes))), examples)
        nodes["skip"] = 1
        self.supply = _joined([nodes, self._offers])
        limited = [len(nodes) + row for row in self.limited]
        fleet.write_shadows(self.supply, limited, list(self.limited.values()))
        counted, first_pool = [*range(len(nodes)), *limited], 1 + len(self.world.policy.pricing.commitments)
        self.supply["pool"][counted, LIMIT] = first_pool + np.arange(len(counted))
        self.supply["draw"][counted, LIMIT] = 1

    def sites_of(self, hosts: list[Host]) -> Array:
        """A copy of these hosts' rows. Each is ready or has work. An idle node has the row of its kind."""
        fleet, kinds = self.fleet, {kind: row for row, kind in enumerate(self.kinds)}
        idle = {n: kinds[kind] for n, host in enumerate(hosts) if (kind := fleet.idle_kind(host))}
        sites = fleet.sites.take([fleet.rows[host] for host in hosts])
        sites[list(idle)] = self.supply[list(idle.values())]
        return sites

    def _pools(self) -> tuple[Array, Array]:
        world, families = self.world, self._families.copy() if self.limited else self._families
        pricing = world.policy.pricing
        left = [pricing.hybrid_benefit_cores - world.benefit_cores_used]
        left += [prices.unused_cover(world, name) for name in pricing.commitments]
        left += self._idle_counts
        for row, (family, _) in self.limited.items():
            key = self.offer_keys[row]
            left.append(world.offers[key].event.limit - len(world.rented.get(key, ())))
            if left[-1] <= 0:
                families[self.masks.families[family]]["offers"] -= 1
                families[self.masks.families[family]]["sold_out"] += 1
        return np.maximum(0.0, np.array(left, float)), families

    def pose(self, now_ms: int, specs: Sequence[Spec], counts: Sequence[int], run: Array) -> Problem:
        """`run` holds the strategy's settings; the round's own are added."""
        fleet, classes = self.fleet, self.masks.classes(specs)
        classes["count"], classes["ends_ms"] = counts, np.minimum(NEVER_MS, now_ms + classes["lease_ms"])
        fleet.make_room(sum(counts) + SPARE_SITES)
        pools, families = self._pools()
        self._stamp += 1
        state = run[0]
        state["stamp"], state["mix_stamp"], state["hosts"] = self._stamp, self._mix_stamp, len(fleet.hosts)
        state["unavailable_hosts"] = len(self.world.hosts) - fleet.ready.total()
        state["now"], state["cost_weight"] = now_ms / HOUR_MS, self.world.policy.objective.cost / MICRO
        return Problem(
            classes, self.masks.terms, fleet.sites, self.supply, pools, families, self._demand, self._mix, run
        )


def _joined(parts: list[Array]) -> Array:
    """As bytes: NumPy would otherwise copy field by field, and drop the padding."""
    return np.concatenate([sites.view(np.uint8) for sites in parts]).view(parts[0].dtype)
