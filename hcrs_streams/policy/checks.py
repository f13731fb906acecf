"""Every hard rule in plain code. The engine passes each placement through here, and so does `verify`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import orjson

from hcrs_streams.events.adaptation import Plugin
from hcrs_streams.events.codec import Spec, Submission
from hcrs_streams.events.fields import suggest
from hcrs_streams.events.models import GPU, NOTHING, Offer
from hcrs_streams.events.quantities import MILLI
from hcrs_streams.events.reasons import Rejected, Released, Rule
from hcrs_streams.policy.hosts import (
    NEVER_MS,
    REGION,
    Claim,
    Family,
    Host,
    Room,
    Workload,
    domain_of,
    provider_of,
    whole_gpus,
    with_gpu,
)
from hcrs_streams.policy.prices import budget_rate, hourly_cost, quote
from hcrs_streams.policy.world import World


def undefined(name: str, known: Collection[str]) -> str:
    hint = suggest(name, known) if known else ""
    return f"the policy does not define {name!r}{hint}"[:300]


def inadmissible(world: World, workload: Workload) -> tuple[Rejected, str] | None:
    """Why the policy turns this work away wherever it would run."""
    spec = workload.spec
    if spec.is_simple and not world.denials and world.facts(spec).tag_names is not None:
        return None
    for tag in world.tags_of(spec):
        if tag not in world.tags:
            return Rejected.UNKNOWN_CLASSIFICATION, undefined(tag, world.tags)
    name, known = spec.terms.context_class, world.policy.context_classes
    if name and name not in known and not workload.host:
        return Rejected.UNKNOWN_CONTEXT_CLASS, undefined(name, known)
    tokens = spec.terms.tokens
    if tokens and (most := world.tenant(spec.tenant).max_tokens) is not None and tokens > most:
        return Rejected.TOKEN_LIMIT, f"asks for {tokens} tokens; the tenant's limit is {most}"
    if world.denials and (denials := world.denials.get(judged_as(workload))):
        return Rejected.GUARDRAIL, "; ".join(denials)
    return None


def judged_as(work: Submission | Workload) -> str:
    """What a guardrail's denial is filed under. Plugins may give equal manifests different terms."""
    return work.fingerprint + work.spec.key


def lacks_dataset(world: World, spec: Spec) -> bool:
    return bool(spec.terms.near and spec.terms.near.dataset and not world.dataset_of(spec))


def validators(world: World, spec: Spec) -> list[Plugin]:
    """The plugins that must answer before this work is scheduled. A dataset that is not declared may have any tag."""
    plugins, tags = (
        world.policy.plugins,
        tuple(world.tags) if lacks_dataset(world, spec) else world.tags_of(spec),
    )
    return [
        plugin for plugin in plugins if plugin.hook != "onPostAllocate" and plugin.covers(spec.tenant, tags)
    ]


def placement_refusal(
    world: World, workload: Workload, host: Host, gpus: Sequence[int], now_ms: int
) -> Rule | None:
    """The first rule that starting this work on the host now would break, its cost aside."""
    spec = workload.spec
    if rule := fixed_refusal(world, spec, host) or sharing_refusal(world, spec, host, gpus):
        return rule
    if host.booked and not leaves_bookings_room(
        world, workload, host, gpus, now_ms, workload.lease_end_ms(now_ms)
    ):
        return Rule.HELD
    if spec.named and site_room(world, spec, host.family[REGION]) == 0:
        return Rule.SITE_RESOURCE
    if workload.timing or workload.job:
        rule = _timing_refusal(workload, host, now_ms) or _replica_refusal(workload, host)
    if not rule and world.facts(spec).has_allowance and not workload.booked:
        count, rule = allowance(world, spec)
        return None if count else rule
    return rule


def over_ceiling(spec: Spec, cost: int) -> bool:
    ceiling = spec.terms.max_cost_per_hour
    return ceiling is not None and cost > ceiling


def cost_refusal(world: World, workload: Workload, host: Host, cost: int, now_ms: int) -> Rule | None:
    spec = workload.spec
    if not spec.is_simple and over_ceiling(spec, cost):
        return Rule.COST_CEILING
    if spec.tenant in world.accounts:
        rate = budget_rate(world, workload, host, cost, now_ms)
        if not affords(world, spec.tenant, rate, now_ms, workload.lease_end_ms(now_ms)):
            return Rule.BUDGET
    return None


def affords(world: World, tenant: str, cost: int, start_ms: int, end_ms: int) -> bool:
    budget = world.tenant(tenant).budget
    return not budget or world.accounts[tenant].holds(budget, cost, start_ms, end_ms)


def fixed_refusal(world: World, spec: Spec, host: Host) -> Rule | None:
    """What rules the host out, however empty it is."""
    return Rule.UNAVAILABLE if host.state != "ready" else family_refusal(world, spec, host.family)


def family_refusal(world: World, spec: Spec, family: Family) -> Rule | None:
    known = world.facts(spec).refusals
    try:
        return known[family]
    except KeyError:
        known[family] = region_refusal(world, spec, family[REGION]) or _machine_refusal(world, spec, family)
        return known[family]


def _machine_refusal(world: World, spec: Spec, family: Family) -> Rule | None:
    region, os, arch, gpu_model, purchase, _, labels = family
    terms = spec.terms
    if terms.near and (anchor := world.anchor_of(spec)) != region:
        rtt_us = None if anchor is None else world.rtt_us(anchor, region)
        if rtt_us is None or terms.max_latency_us is None or rtt_us > terms.max_latency_us:
            return Rule.NEAR
    if terms.data and terms.max_latency_us is not None:
        rtt_us = world.rtt_us(terms.data.region, region)
        if rtt_us is None or rtt_us > terms.max_latency_us:
            return Rule.LATENCY
    if os != terms.os:
        return Rule.OS
    if arch not in terms.arch:
        return Rule.ARCH
    if terms.gpu_models and gpu_model not in terms.gpu_models:
        return Rule.GPU_MODEL
    if purchase == "spot" and not terms.interruptible:
        return Rule.SPOT
    if any(orjson.loads(labels).get(key) not in values for key, values in terms.node_selector.items()):
        return Rule.SELECTOR
    return None


def tag_refusal(world: World, spec: Spec, region: str) -> Rule | None:
    """What the workload's classifications have against a region."""
    facts, zones = world.region(region), world.policy.zones
    if any(tag not in world.tags for tag in world.tags_of(spec)):
        return Rule.RESIDENCY
    rules = [world.tags[tag][1] for tag in world.tags_of(spec)]
    if any(
        r.jurisdictions is not None and set(r.jurisdictions).isdisjoint(facts.jurisdictions) for r in rules
    ):
        return Rule.RESIDENCY
    if any(r.zones is not None and not any(region in zones[zone] for zone in r.zones) for r in rules):
        return Rule.RESIDENCY
    if any(not set(r.certifications) <= set(facts.certifications) for r in rules):
        return Rule.CERTIFICATION
    if any(r.providers is not None and provider_of(region) not in r.providers for r in rules):
        return Rule.PROVIDER
    return None


def data_is_outside(world: World, spec: Spec) -> bool:
    """Whether the workload's own data lies where its classifications would not let it run."""
    facts = world.facts(spec)
    if facts.data_is_outside is None:
        facts.data_is_outside = bool((data := spec.terms.data) and tag_refusal(world, spec, data.region))
    return facts.data_is_outside


def region_refusal(world: World, spec: Spec, region: str) -> Rule | None:
    allowed = world.guarded_regions(spec)
    return tag_refusal(world, spec, region) or (
        None if allowed is None or region in allowed else Rule.GUARDRAIL
    )


def sharing_refusal(world: World, spec: Spec, host: Host, gpus: Sequence[int]) -> Rule | None:
    used, external, capacity = host.used, host.external, host.capacity
    for d, need in enumerate(spec.need):
        if need and need + used[d] + external[d] > capacity[d]:
            return Rule.CAPACITY
    if gpus or spec.need[GPU]:
        free, share = host.gpu_free(), min(spec.need[GPU], MILLI)
        if not len(gpus) == len(set(gpus)) == -(-spec.need[GPU] // MILLI):
            return Rule.CAPACITY
        if not all(0 <= device < len(free) and free[device] >= share for device in gpus):
            return Rule.CAPACITY
    for name, amount in spec.named.items():
        if name not in world.site_resources and amount > host.named_free(name):
            return Rule.CAPACITY
    # A tenant that is already on the host has passed this test against all the others.
    if spec.tenant not in host.tenants and not may_share(world, spec.tenant, host.tenants):
        return Rule.ISOLATION
    return None


def may_share(world: World, tenant: str, others: Collection[str]) -> bool:
    if tenant not in world.isolated and world.isolated.isdisjoint(others):
        return True
    return all(_tolerates(world, tenant, other) and _tolerates(world, other, tenant) for other in others)


def _tolerates(world: World, tenant: str, other: str) -> bool:
    rules = world.tenant(tenant)
    return not rules.isolated or other == tenant or other in rules.shares_with


def fits_room(world: World, spec: Spec, room: Room, gpus: Sequence[int] | None = None) -> bool:
    """Without `gpus`, the devices are not chosen yet, and whole ones are needed."""
    need = whole_gpus(spec.need)
    if gpus is not None:
        need = with_gpu(need, MILLI * len(set(gpus) - room.devices_in_use))
    return (
        all(amount <= max(0, free) for amount, free in zip(need, room.free, strict=True))
        and all(
            name in world.site_resources or amount <= room.named[name] for name, amount in spec.named.items()
        )
        and may_share(world, spec.tenant, room.tenants)
    )


def leaves_bookings_room(
    world: World, workload: Workload, host: Host, gpus: Sequence[int] | None, start_ms: int, end_ms: int
) -> bool:
    """Whether it fits beside the host's other reservations all through that time."""
    claims = [other.claim for other in host.booked.values() if other is not workload]
    return fits_beside(
        world,
        workload.spec,
        host.without([workload]) if workload.key in host.work else host,
        claims,
        gpus,
        start_ms,
        end_ms,
    )


def fits_beside(
    world: World,
    spec: Spec,
    host: Host,
    claims: list[Claim],
    gpus: Sequence[int] | None,
    start_ms: int,
    end_ms: int,
) -> bool:
    """Room only shrinks when a claim starts, so those are the instants to look at."""
    instants = {
        max(start_ms, claim.start_ms)
        for claim in claims
        if start_ms < claim.end_ms and claim.start_ms < end_ms
    }
    instants |= {start_ms} if gpus is None else set()
    return all(fits_room(world, spec, host.room_at(at_ms, claims), gpus) for at_ms in instants)


def may_extend(world: World, running: list[Workload], now_ms: int, end_ms: int) -> bool:
    """Whether these leases can end then without running into a reservation, even where a move fails."""
    trials: dict[Host, Host] = {}
    for workload in (copy for w in running for copy in (w, w.twin) if copy):
        if (host := workload.host) and host.booked and end_ms > workload.held_until_ms:
            trial = trials.setdefault(host, host.without([]))
            if not leaves_bookings_room(world, workload, trial, workload.gpus, now_ms, end_ms):
                return False
            trial.work[workload.key] = replace(workload, expires_ms=end_ms, twin=None)
    return True


def exceeds_module(world: World, spec: Spec, lease_ms: int) -> bool:
    """Where a lease module chooses the lease, no renewal is longer than its choice."""
    has_module = world.policy.plugins and any(plugin.hook == "lease" for plugin in validators(world, spec))
    return bool(has_module) and lease_ms > (spec.lease_ms or NEVER_MS)


def affords_extension(world: World, running: list[Workload], end_ms: int) -> bool:
    start_ms = min(workload.expires_ms or NEVER_MS for workload in running)
    cost = sum(copy.cost for w in running for copy in (w, w.twin) if copy)
    return affords(world, running[0].spec.tenant, cost, start_ms, end_ms)


def booking_refusal(world: World, workload: Workload, host: Host) -> Rule | None:
    """Why the host cannot be promised for the workload's window."""
    start_ms, end_ms, spec = workload.claim
    if host.rented_ms is not None or spec.need[GPU] > host.capacity[GPU]:
        return Rule.CAPACITY
    if rule := fixed_refusal(world, spec, host):
        return rule
    return None if leaves_bookings_room(world, workload, host, None, start_ms, end_ms) else Rule.CAPACITY


def is_unpromisable(world: World, spec: Spec) -> bool:
    """A budget, or a resource that a site shares, may be used up by the time of a reservation."""
    return bool(world.tenant(spec.tenant).budget) or world.uses_site_resource(spec)


def keeps_promise(world: World, workload: Workload, host: Host) -> bool:
    spec = workload.spec
    cost = hourly_cost(world, spec, host, host.weight(spec.need))
    return not (
        booking_refusal(world, workload, host) or over_ceiling(spec, cost) or is_unpromisable(world, spec)
    )


def _timing_refusal(workload: Workload, host: Host, now_ms: int) -> Rule | None:
    if workload.host:
        return None  # A move keeps the lease that it began in time.
    if workload.timing and now_ms < (workload.timing.not_before or 0):
        return Rule.NOT_BEFORE
    if (latest_ms := workload.latest_start_ms) is not None and now_ms > latest_ms:
        return Rule.DEADLINE
    return Rule.RESERVED if workload.booked and workload.booked.name != host.name else None


def _replica_refusal(workload: Workload, host: Host) -> Rule | None:
    job, terms = workload.job, workload.spec.terms
    if job and terms.spread:
        domain = domain_of(terms.spread.over, host.name, host.family)
        if job.domains[domain] - bool(workload.host and workload.domain == domain) >= terms.spread.max:
            return Rule.SPREAD
    if job and terms.gang and job.regions.total() > job.regions[host.family[REGION]]:
        return Rule.GANG
    return None


def site_room(world: World, spec: Spec, region: str) -> int | None:
    """How many more of these workloads the region's shared resources hold; None if any number."""
    wanted = ((name, amount) for name, amount in spec.named.items() if name in world.site_resources)
    return min((world.site_free(region, name) // amount for name, amount in wanted), default=None)


def allowance(world: World, spec: Spec, promised: Sequence[int] = (*NOTHING, 0)) -> tuple[int, Rule]:
    """How many more of these workloads the tenant's quota and token budget hold, and which holds fewer.

    `promised` is what is taken beyond the present use: a resource vector, then tokens.
    """
    tenant, counts = world.tenant(spec.tenant), [(NEVER_MS, Rule.QUOTA)]
    if quota := tenant.quota:
        parts = zip(
            quota.vector, world.tenant_use.get(spec.tenant, NOTHING), promised, spec.need, strict=False
        )
        counts += [((most - used - more) // need, Rule.QUOTA) for most, used, more, need in parts if need]
    if tenant.budget and tenant.budget.tokens is not None and spec.terms.tokens:
        left = tenant.budget.tokens - world.accounts[spec.tenant].tokens - promised[-1]
        counts.append((left // spec.terms.tokens, Rule.BUDGET))
    count, rule = min(counts)
    return max(0, count), rule


def may_rent(world: World, offer: Offer, with_benefit: bool, count: int = 1) -> bool:
    limit = world.offer_limit(offer)
    if offer.key in world.set_aside or (
        limit is not None and len(world.rented.get(offer.key, ())) + count > limit
    ):
        return False
    cores_left = world.policy.pricing.hybrid_benefit_cores - world.benefit_cores_used
    return not with_benefit or 0 < quote(world, offer).benefit_cores <= cores_left


def is_evictable(workload: Workload) -> bool:
    """Not if it was reserved, or if at some point of its lease a fresh one would miss its deadline.

    Nor while it moves.
    """
    if workload.twin or not (timing := workload.timing):
        return not workload.twin
    latest_ms = workload.latest_start_ms
    return not timing.reserve and (latest_ms is None or latest_ms >= (workload.expires_ms or NEVER_MS))


def is_movable(workload: Workload) -> bool:
    """A gang would have to move as one, and a reservation names its node."""
    terms, timing = workload.spec.terms, workload.timing
    is_tied = workload.twin or (terms.gang and workload.job) or (timing and timing.reserve)
    return terms.movable and not is_tied


def with_gang(workload: Workload) -> list[Workload]:
    """Those that have to leave if this one does."""
    return [peer for peer in workload.peers if peer.host] if workload.spec.terms.gang else [workload]


def _reads_forbidden_copy(world: World, workload: Workload) -> bool:
    """A copy that has been superseded is kept for as long as it is read, so its readers have to go."""
    listing = workload.reads and world.dataset_of(workload.spec)
    return bool(workload.reads and listing and region_refusal(world, listing.spec, workload.reads.region))


def displaced(world: World, host: Host) -> Iterator[tuple[Workload, Released]]:
    """The work that may not stay on a host after it or the policy has changed. Older work stays first.

    Latency, labels, quota and cost are judged when work is placed, and evict nothing.
    """
    work = list(host.work.values())
    kept, lost = host.without(work), host.replaced or host.state == "down"
    kept.external = NOTHING
    for workload in work:
        spec = workload.spec
        rule = sharing_refusal(world, spec, kept, workload.gpus)
        if lost or rule is Rule.CAPACITY:
            yield workload, Released(host.ended or Released.HOST_LOST)
        elif lacks_dataset(world, spec):
            # It would otherwise run on without the dataset's tags.
            yield workload, Released.DATA_EXPIRED
        elif (
            rule
            or inadmissible(world, workload)
            or region_refusal(world, spec, host.family[REGION])
            or _reads_forbidden_copy(world, workload)
        ):
            yield workload, Released.POLICY_CHANGED
        else:
            kept.hold(workload, +1)


def evictions(world: World, hosts: Iterable[Host]) -> dict[Workload, Released]:
    """The displaced work of these hosts, with the rest of its gangs.

    Allocations that are being left come first, so that no workload falls back on one of them.
    """
    found: dict[Workload, Released] = {}
    for workload, reason in (pair for host in hosts if host.work for pair in displaced(world, host)):
        if workload not in found:
            found |= dict.fromkeys(with_gang(workload), reason)
    return dict(sorted(found.items(), key=lambda item: not item[0].is_leaving))
