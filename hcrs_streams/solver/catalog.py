"""The offers that are worth weighing, as rows of `supply`."""

from typing import NamedTuple

import numpy as np

from hcrs_streams.events.models import STORAGE, Offer, OfferKey
from hcrs_streams.events.quantities import HOUR_MS, MICRO, MONTH_HOURS
from hcrs_streams.policy import prices
from hcrs_streams.policy.hosts import OWNED, PURCHASE, REGION, Family, family_of, provider_of
from hcrs_streams.policy.world import World
from hcrs_streams.solver.layout import COMMITMENT, LICENCE, Array, empty_machines
from hcrs_streams.solver.masks import Masks

# Prepaid capacity keeps this much of its price in the objective, so that it is still packed well.
PREPAID_PART = 0.02
# The pool of Hybrid Benefit cores. The commitments follow it, and then the counted machines.
LICENCE_POOL = 0


class Shelf(NamedTuple):
    """One family's offers. The first `limited` of them have a limit."""

    sites: Array
    keys: list[OfferKey]
    limited: int
    outpriced: int
    withdrawn: int


def interruption_share(world: World, offer: Offer, now_ms: int | None = None) -> float:
    """The expected cost of interruptions, as a share of a spot price: how often, times the work lost.

    With `now_ms` it is that of one more instance, by what the pool's reports have shown until then.
    """
    if offer.purchase != "spot":
        return 0.0
    stated, lost_ms = prices.stated_interruptions(world, offer), world.policy.pricing.spot_lost_work
    if now_ms is None or not world.hears_instances:
        return stated / MICRO / MONTH_HOURS * lost_ms / HOUR_MS
    return world.pools.interruption_share(offer.key, now_ms, stated, lost_ms) + world.pools.surcharge(
        offer.key, now_ms
    )


def commitment_pool(world: World, family: Family) -> int:
    """That of the commitment which may pay for such machines, or 0."""
    providers, provider = list(world.policy.pricing.commitments), provider_of(family[REGION])
    is_covered = family[PURCHASE] == "on_demand" and provider in providers
    return LICENCE_POOL + 1 + providers.index(provider) if is_covered else 0


def priced_machines(
    masks: Masks, families: list[Family], capacity: Array, price: Array, risk: Array
) -> Array:
    """Empty sites. `price` is in micro-dollars an hour, and `risk` is their `interruption_share`."""
    sites = empty_machines(capacity)
    # Named resources are counted, but say nothing of how large or how full a machine is.
    sites["inverse"][:, masks.dims - len(masks.named) :] = 0
    sites["family"] = [masks.families[family] for family in families]
    sites["metered"] = [family[PURCHASE] not in (OWNED, "reserved") for family in families]
    sites["price"] = price / MICRO * [PREPAID_PART if f[PURCHASE] == "reserved" else 1 for f in families]
    sites["billed"], sites["interruption"] = price, price / MICRO * risk
    return sites


class Catalog:
    def __init__(self, world: World, masks: Masks) -> None:
        self.world, self.masks = world, masks
        self.shelves: dict[Family, Shelf] = {}
        self._family_of: dict[OfferKey, Family] = {}
        # Per offer: its capacity, price, licence, cores of Hybrid Benefit, interruption share and limit.
        self._rows: dict[Family, dict[OfferKey, tuple[float, ...]]] = {}

    def update(self, keys: list[OfferKey], now_ms: int) -> None:
        world, changed = self.world, set()
        offers: list[Offer] = [world.offers[key].event for key in keys]
        quotes = [prices.quote(world, offer) for offer in offers]
        capacities = self.masks.vectors(
            (q.capacity, o.resources.named) for o, q in zip(offers, quotes, strict=True)
        )
        for key, offer, quote, capacity in zip(keys, offers, quotes, capacities.tolist(), strict=True):
            if former := self._family_of.get(key):
                del self._rows[former][key]
                changed.add(former)
            family = self._family_of[key] = family_of(offer, world.selector_keys)
            limit = 0 if key in world.set_aside else world.offer_limit(offer)
            row = (
                *capacity,
                *quote[1:],
                interruption_share(world, offer, now_ms),
                np.inf if limit is None else limit,
            )
            self._rows.setdefault(family, {})[key] = row
            changed.add(family)
        for family in changed:
            self.shelves[family] = self._shelve(family)

    def _shelve(self, family: Family) -> Shelf:
        dims, keys = self.masks.dims, sorted(self._rows[family])
        table = np.array([self._rows[family][key] for key in keys], float).reshape(-1, dims + 5)
        price, licence, _, interruption, limit = table[:, dims:].T
        # Volumes cost extra, so they do not make up for local disks.
        disks = np.where(np.isinf(table[:, STORAGE]), 0, table[:, STORAGE])
        merits = np.column_stack(
            [table[:, :dims], disks, -price, licence - price, -price * (1 + interruption)]
        )
        limited = np.flatnonzero((limit > 0) & (limit < np.inf)).tolist()
        rows = [*limited, *_undominated(merits, price, np.flatnonzero(np.isinf(limit)))]
        withdrawn = int((limit == 0).sum())
        sites, outpriced = self._sites(family, table[rows]), len(keys) - len(rows) - withdrawn
        return Shelf(sites, [keys[row] for row in rows], len(limited), outpriced, withdrawn)

    def _sites(self, family: Family, table: Array) -> Array:
        dims, pricing = self.masks.dims, self.world.policy.pricing
        price, licence, cores, interruption, _ = table[:, dims:].T
        sites = priced_machines(self.masks, [family] * len(table), table[:, :dims], price, interruption)
        sites["skip"] = np.arange(len(sites), 0, -1)
        if pricing.hybrid_benefit_cores:
            sites["pool"][:, LICENCE] = np.where(cores > 0, LICENCE_POOL, -1)
            sites["draw"][:, LICENCE], sites["saving"][:, LICENCE] = cores, licence / np.maximum(price, 1)
        if pool := commitment_pool(self.world, family):
            sites["pool"][:, COMMITMENT] = pool
            sites["draw"][:, COMMITMENT], sites["saving"][:, COMMITMENT] = price, 1 - PREPAID_PART
        return sites


def _undominated(merits: Array, price: Array, rows: Array) -> list[int]:
    """The rows, cheapest first, that no other matches or beats in every column."""
    rows = rows[np.lexsort((-merits[rows, 1], -merits[rows, 0], price[rows]))]
    kept = []
    while len(rows):
        kept.append(rows[0])
        rows = rows[(merits[rows] > merits[rows[0]]).any(axis=1)]
    return kept
