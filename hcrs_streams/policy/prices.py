"""The cost model: what an offer or a placement costs under the policy, in micro-dollars an hour."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from hcrs_streams.events.codec import Input, Spec
from hcrs_streams.events.datasets import Dataset, Storage
from hcrs_streams.events.models import STORAGE, Offer, Vector
from hcrs_streams.events.quantities import MICRO, MILLI, MONTH_HOURS
from hcrs_streams.policy.hosts import (
    ATTACHED_STORAGE,
    PURCHASE,
    REGION,
    Host,
    Workload,
    family_of,
    provider_of,
)
from hcrs_streams.policy.world import World

MIN_BILLED_MS = 60_000
# Azure asks for at least eight core licences for each virtual machine.
MIN_BENEFIT_CORES = 8


class Quote(NamedTuple):
    """`price` is billed. Hybrid Benefit takes `benefit_cores` of the owned licences and saves `licence`."""

    capacity: Vector
    price: int
    licence: int
    benefit_cores: int


def quote(world: World, offer: Offer) -> Quote:
    pricing = world.policy.pricing
    cpu, memory, storage, gpu = offer.resources.vector
    cores = -(-cpu // MILLI)
    price, licence = _discounted(world, offer), 0
    if offer.os == "windows" and not offer.licence_included:
        licence = cores * pricing.windows_licence_per_core_hour
        price += licence
    elif offer.os == "windows" and (twin := world.offers.get((*offer.key[:4], "linux"))):
        licence = max(0, price - (_discounted(world, twin.event) or price))
    overhead = pricing.overhead
    capacity = (
        max(0, cpu * (offer.baseline or MICRO) // MICRO - overhead.cpu),
        max(0, memory - overhead.memory),
        storage or ATTACHED_STORAGE,
        gpu,
    )
    has_benefit = licence and offer.purchase != "reserved" and provider_of(offer.region) == "azure"
    return Quote(
        capacity, price + overhead.cost_per_hour, licence, has_benefit and max(cores, MIN_BENEFIT_CORES)
    )


def _discounted(world: World, offer: Offer) -> int:
    for discount in world.policy.pricing.discounts:
        if (
            offer.purchase in discount.purchase
            and discount.provider in (None, provider_of(offer.region))
            and discount.region in (None, offer.region)
            and fnmatchcase(offer.instance_type.lower(), discount.instance_type.lower())
        ):
            return reduced(offer.price_per_hour, discount.percent)
    return offer.price_per_hour


def stated_interruptions(world: World, offer: Offer) -> int:
    """Millionths a month, before anything is learned."""
    stated = offer.interruptions_per_month
    return world.policy.pricing.spot_interruptions_per_month if stated is None else stated


def reduced(price: int, millionths_off: int) -> int:
    return price - price * millionths_off // MICRO


def instance(world: World, name: str, serial: int, offer: Input, now_ms: int, with_benefit: bool) -> Host:
    """The host that renting an offer gives."""
    terms = quote(world, offer.event)
    price, cores = (terms.price - terms.licence, terms.benefit_cores) if with_benefit else (terms.price, 0)
    return Host(
        name,
        serial,
        offer.event,
        offer.raw,
        family_of(offer.event, world.selector_keys),
        terms.capacity,
        price,
        now_ms,
        cores,
    )


def commitment_cover(world: World, provider: str) -> int:
    """How much on-demand use the provider's commitment pays for, at on-demand prices."""
    commitment = world.policy.pricing.commitments.get(provider)
    return commitment.per_hour * MICRO // (MICRO - commitment.percent) if commitment else 0


def unused_cover(world: World, provider: str) -> int:
    """Below zero if on-demand use exceeds what the commitment pays for."""
    return commitment_cover(world, provider) - world.on_demand_rate[provider]


def added_rate(world: World, starting: Iterable[Host], ending: Iterable[Host]) -> int:
    """What the bill gains when some hosts come into use and others go out of it."""
    added, on_demand = 0, Counter[str]()
    for sign, hosts in ((+1, starting), (-1, ending)):
        for host in hosts:
            if host.family[PURCHASE] == "on_demand":
                on_demand[provider_of(host.family[REGION])] += sign * host.price
            elif host.family[PURCHASE] != "reserved":
                added += sign * host.price
    for provider, change in on_demand.items():
        beyond = -unused_cover(world, provider)
        added += max(0, beyond + change) - max(0, beyond)
    return added


def egress_rate(world: World, spec: Spec, region: str) -> int:
    known = world.facts(spec).egress
    if region not in known:
        data = spec.terms.data
        known[region] = (
            -(-data.mb_per_hour * world.egress_per_gb(data.region, region) // MILLI) if data else 0
        )
    return known[region]


def storage_rate(world: World, size: int) -> int:
    return -(-size * world.policy.pricing.storage_per_gb_month // (2**30 * MONTH_HOURS))


def hourly_cost(world: World, spec: Spec, host: Host, weight: int) -> int:
    """A workload's part of its host's price when all its work has this weight, plus its egress and volumes."""
    cost = -(-host.price * host.weight(spec.need) // weight) + egress_rate(world, spec, host.family[REGION])
    if spec.need[STORAGE] and host.capacity[STORAGE] == ATTACHED_STORAGE:
        cost += storage_rate(world, spec.need[STORAGE])
    return cost


def budget_rate(world: World, workload: Workload, host: Host, cost: int, now_ms: int) -> int:
    """What a budget is charged an hour: `cost`, but the host's whole price for the part of the lease that
    outlasts the other leases there, since the workload then keeps the host running alone.
    """
    spec, end_ms = workload.spec, workload.lease_end_ms(now_ms)
    lease_ms = max(1, end_ms - now_ms)
    alone_ms = min(lease_ms, max(0, end_ms - host.leased_until_ms))
    return cost + (hourly_cost(world, spec, host, host.weight(spec.need)) - cost) * alone_ms // lease_ms


def keeping_rate(dataset: Dataset, tier: Storage) -> int:
    return dataset.size * tier.price_per_gb_month // (2**30 * MONTH_HOURS)


def reading_rate(dataset: Dataset, tier: Storage) -> int:
    return dataset.access.mb_per_hour * tier.read_price_per_gb // MILLI


def transfer(world: World, dataset: Dataset, region: str) -> int:
    """In micro-dollars, once."""
    return dataset.size * world.egress_per_gb(dataset.region, region) >> 30
