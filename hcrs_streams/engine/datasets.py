"""Keeps one copy of each dataset on the cheapest storage tier that its rules allow."""

from functools import partial

from hcrs_streams.engine import reports
from hcrs_streams.engine.orders import Orders
from hcrs_streams.engine.round import Round
from hcrs_streams.events.codec import Input, Json
from hcrs_streams.events.datasets import Dataset, Storage
from hcrs_streams.events.quantities import HOUR_MS, MICRO, MONTH_HOURS
from hcrs_streams.events.reasons import Rejected, Released, Unchanged, Waits
from hcrs_streams.policy import checks, prices
from hcrs_streams.policy.catalog import Copy, Listing
from hcrs_streams.policy.world import World

MAX_DATASETS = 10_000


def declare(orders: Orders, given: Input) -> None:
    round_, world, dataset = orders.round, orders.state.world, given.event
    former = world.datasets.get(name := f"{dataset.tenant}/{dataset.id}")
    answer = partial(_answer, round_, dataset)
    if unknown := [tag for tag in dataset.classifications if tag not in world.tags]:
        round_.ignore(given)
        answer("refusal", Rejected.UNKNOWN_CLASSIFICATION, checks.undefined(unknown[0], world.tags))
        return
    if not former and round_.state.datasets_by_tenant[dataset.tenant] >= MAX_DATASETS:
        round_.ignore(given)
        answer(
            "refusal", Rejected.QUEUE_FULL, f"the tenant has {MAX_DATASETS:,} datasets, which is the limit"
        )
        return
    round_.accept(given)
    listing, seq = world.datasets[name], round_.state.seq
    if listing.copy and listing.copy.version != dataset.version:
        _decide(round_, "invalidate", listing, listing.copy)
    _settle(round_, listing, is_declared=True)
    if round_.state.seq == seq:
        answer("duplicate", Unchanged.ALREADY_SEEN, "its copy stays where it is, under a fresh lease")
    if not former or former.spec.key != listing.spec.key:
        # Work that is near a dataset carries its tags.
        reports.review(orders, round_.state.hosts_reading(name))
        orders.unpark_uncovered()


def _answer(round_: Round, dataset: Dataset, kind: str, reason: str, message: str) -> None:
    fields = {"tenant": dataset.tenant, "dataset": dataset.id, "reason": str(reason), "message": message}
    round_.decide(kind, fields, dataset.request_id)


def settle_all(round_: Round) -> None:
    for listing in round_.state.world.datasets.values() if round_.tiers_changed else ():
        _settle(round_, listing, is_declared=False)
    round_.tiers_changed = False


def _settle(round_: Round, listing: Listing, is_declared: bool) -> None:
    """A copy that is allowed stays until its dataset is declared again, whatever prices do."""
    world, old = round_.state.world, listing.copy
    is_forbidden = old and checks.region_refusal(world, listing.spec, old.region)
    if old and not (is_forbidden or is_declared):
        return
    tiers: list[Storage] = [given.event for given in world.storage.values()]
    costs = [(_hourly_cost(world, listing, t), t.region, t.tier) for t in tiers if _suits(world, listing, t)]
    new = None
    if costs:
        cost, region, tier = min(costs)
        if (new := Copy(region, tier, listing.dataset.version)) != old:
            _decide(round_, "materialize", listing, new, {"cost_per_hour": cost / MICRO})
    if old and old[:2] != (new and new[:2]):
        _decide(
            round_,
            "drop",
            listing,
            old,
            {"reason": str(Released.POLICY_CHANGED if is_forbidden else Released.MOVED)},
        )
    if not new and (old or is_declared):
        message = "no storage tier that its rules allow is known; it is read at its source"
        _answer(round_, listing.dataset, "pending", Waits.NO_TIER, message)


def _suits(world: World, listing: Listing, tier: Storage) -> bool:
    most_us = listing.dataset.access.max_first_byte_us
    is_quick = most_us is None or tier.first_byte_us <= most_us
    return tier.available and is_quick and not checks.region_refusal(world, listing.spec, tier.region)


def _hourly_cost(world: World, listing: Listing, tier: Storage) -> int:
    """Micro-dollars for keeping it, reading it, and bringing it there, over its lease or a month."""
    dataset = listing.dataset
    stay_ms = dataset.lease or MONTH_HOURS * HOUR_MS
    kept = prices.keeping_rate(dataset, tier) * max(stay_ms, tier.minimum_stay)
    is_there = listing.copy == (tier.region, tier.tier, dataset.version)
    brought = 0 if is_there else prices.transfer(world, dataset, tier.region) * HOUR_MS
    return (kept + brought) // stay_ms + prices.reading_rate(dataset, tier)


def keep_time(orders: Orders) -> None:
    round_ = orders.round
    for listing in sorted(round_.state.data_timers.due(round_.now_ms), key=lambda listing: listing.name):
        if listing.expires_ms is not None and listing.expires_ms <= round_.now_ms:
            if listing.copy:
                _decide(round_, "drop", listing, listing.copy, {"reason": str(Released.EXPIRED)})
            round_.note({"type": "delist", "tenant": listing.dataset.tenant, "dataset": listing.dataset.id})
            reports.review(orders, round_.state.hosts_reading(listing.name))
        elif listing.copy:
            _decide(round_, "prefetch", listing, listing.copy)
        else:
            round_.note(
                {"type": "skip_prefetch", "tenant": listing.dataset.tenant, "dataset": listing.dataset.id}
            )


def _decide(round_: Round, kind: str, listing: Listing, copy: Copy, more: Json | None = None) -> None:
    dataset = listing.dataset
    fields = {"tenant": dataset.tenant, "dataset": dataset.id, **copy._asdict(), "source": dataset.region}
    fields |= {"size": dataset.size, "classifications": round_.state.world.tag_names(listing.spec)}
    round_.decide(kind, fields | (more or {}), dataset.request_id)
