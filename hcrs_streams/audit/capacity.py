"""A capacity plan: the cores that will be needed, the reservations that pay, and where burstable types suit."""

from collections import Counter, defaultdict

from hcrs_streams.audit.capacity_use import Kind, Rented, Use, kind_of, time_at_each_level
from hcrs_streams.errors import BadInput
from hcrs_streams.events.codec import Json
from hcrs_streams.events.models import CPU, GPU, MEMORY, STORAGE, Offer
from hcrs_streams.events.quantities import HOUR_MS, MICRO, MILLI, MONTH_HOURS, format_time
from hcrs_streams.forecast.demand import HISTORY_HOURS, WEEK, study
from hcrs_streams.policy import prices
from hcrs_streams.policy.hosts import OWNED, PURCHASE, provider_of
from hcrs_streams.policy.world import World

WEEK_MS = WEEK * HOUR_MS


def plan(use: Use, horizon_hours: int) -> Json:
    """Only whole hours are learned from, and reservations are weighed over whole weeks."""
    stop = use.end_ms // HOUR_MS
    hours = range(max(-(-use.start_ms // HOUR_MS), stop - HISTORY_HOURS), stop)
    if not hours:
        raise BadInput("a forecast needs at least one whole hour of history, and the ledger holds less")
    cores = [use.cores[hour * HOUR_MS] for hour in hours]
    found = study([MILLI * each for each in cores], hours.start, horizon_hours)
    weeks = min(use.end_ms - use.start_ms, HISTORY_HOURS * HOUR_MS) // WEEK_MS
    period = range(use.end_ms - weeks * WEEK_MS if weeks else use.start_ms, use.end_ms)
    offers: defaultdict[Kind, list[Offer]] = defaultdict(list)
    for key, offer in use.worlds[0].offers.items():
        offers[kind_of(key)].append(offer.event)
    kinds = sorted({*use.rented, *(kind for kind, sold in offers.items() if _held(use, sold))})
    nodes = (host for world in use.worlds for host in world.hosts.values() if host.family[PURCHASE] == OWNED)
    return {
        "method": found.method,
        "backtest_error_cores": {name: round(error / MILLI, 3) for name, error in found.errors.items()},
        "owned_cores": sum(host.capacity[CPU] for host in nodes if host.state == "ready") / MILLI,
        "history": [
            {"time": format_time(hour * HOUR_MS), "cores": round(each, 3)}
            for hour, each in zip(hours, cores, strict=True)
        ],
        "forecast": [
            {
                "time": format_time(hour * HOUR_MS),
                "low": low / MILLI,
                "mean": mean / MILLI,
                "high": high / MILLI,
            }
            for hour, (low, mean, high) in enumerate(zip(*found[:3], strict=True), stop)
        ],
        "reservation_weeks": weeks,
        "reservations": [row for k in kinds if weeks and (row := _reservation(use, k, offers[k], period))],
        "burstable": [row for k in kinds if (row := _burstable(use, k, offers[k], period))],
    }


def _held(use: Use, offers: list[Offer]) -> int:
    return sum(world.offer_limit(o) or 0 for o in offers if o.purchase == "reserved" for world in use.worlds)


def _price(world: World, offers: list[Offer], purchase: str) -> int | None:
    """The least among the zones. A price of zero is no list price."""
    priced = (offer for offer in offers if offer.purchase == purchase and offer.price_per_hour)
    return min((prices.quote(world, offer).price for offer in priced), default=None)


def _named(kind: Kind) -> Json:
    return dict(zip(("region", "instance_type", "os"), kind, strict=True))


def _mean_above(times: Counter[int], count: int) -> float:
    return sum(max(0, level - count) * ms for level, ms in times.items()) / times.total()


def break_even(times: Counter[int], reserved: int, on_demand: int) -> int:
    """The most instances that run for a greater share of the time than `reserved` is of `on_demand`."""
    busy_ms, total_ms = 0, times.total()
    for count in sorted(times, reverse=True):
        if (busy_ms := busy_ms + times[count]) * on_demand > total_ms * reserved:
            return count
    return 0


def _reservation(use: Use, kind: Kind, offers: list[Offer], period: range) -> Json | None:
    """It must pay over the whole period and over the last week, so that none is bought for use that has ended."""
    world, held, rented = use.worlds[0], _held(use, offers), use.rented[kind]
    times, recent = (
        time_at_each_level(rented.steps, period),
        time_at_each_level(rented.steps, period[-WEEK_MS:]),
    )
    if not held and not max(times):
        return None
    reserved, on_demand = _price(world, offers, "reserved"), _price(world, offers, "on_demand")
    if on_demand and (unreserved := _mean_above(times, held)):
        # A reserved instance gets no Hybrid Benefit.
        licences = _mean_above(time_at_each_level(rented.licence_steps, period), 0)
        on_demand = max(1, on_demand - round(licences / unreserved))
    row = _named(kind) | {
        "mean_instances": round(_mean_above(times, 0), 2),
        "peak_instances": max(times),
        "held": held,
        "on_demand_per_hour": on_demand and on_demand / MICRO,
        "reserved_per_hour": reserved and reserved / MICRO,
        "has_commitment": provider_of(kind[0]) in world.policy.pricing.commitments,
    }
    if not reserved or not on_demand:
        return row | {"best": None, "buy": None, "saving_usd_per_month": None}
    best = min(break_even(times, reserved, on_demand), break_even(recent, reserved, on_demand))
    buy = max(0, best - held)
    saving = (_mean_above(times, held) - _mean_above(times, held + buy)) * on_demand - buy * reserved
    return row | {"best": best, "buy": buy, "saving_usd_per_month": round(saving * MONTH_HOURS / MICRO, 2)}


def _burstable(use: Use, kind: Kind, offers: list[Offer], period: range) -> Json | None:
    """The cheapest burstable type that holds the fullest instance's work, and sustains its CPU use."""
    world, rented, held = use.worlds[0], use.rented[kind], _held(use, offers)
    price, instances = (
        _price(world, offers, "on_demand"),
        _mean_above(time_at_each_level(rented.steps, period), held),
    )
    if not price or not instances or offers[0].baseline or not rented.peak[CPU]:
        return None
    load = rented.peak[CPU] * (use.busiest_share if rented.is_measured else 1)
    suited = (o.event for o in world.offers.values() if _suits(world, o.event, offers[0], rented, load))
    cheapest = min(((prices.quote(world, o).price, o.instance_type) for o in suited), default=None)
    if not cheapest or cheapest[0] >= price:
        return None
    return _named(kind) | {
        "burstable_type": cheapest[1],
        "cores_used": round(load / MILLI, 3),
        "is_measured": rented.is_measured,
        "saving_usd_per_month": round(instances * (price - cheapest[0]) * MONTH_HOURS / MICRO, 2),
    }


def _suits(world: World, offer: Offer, present: Offer, rented: Rented, load: float) -> bool:
    place = (offer.region, offer.os, offer.arch)
    if not offer.baseline or place != (present.region, present.os, present.arch) or rented.peak[GPU]:
        return False
    cpu, memory, storage, _ = offer.resources.vector
    overhead = world.policy.pricing.overhead
    return (
        offer.purchase == "on_demand"
        and offer.limit != 0
        and load + overhead.cpu <= cpu * offer.baseline / MICRO
        and rented.peak[CPU] <= cpu - overhead.cpu
        and rented.peak[MEMORY] <= memory - overhead.memory
        and not 0 < storage < rented.peak[STORAGE]
    )
