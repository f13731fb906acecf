"""Advance reservations: a node is promised for a window, and the promise binds every later placement."""

from collections import Counter

from hcrs_streams.engine.gate import Gate, tightest_devices
from hcrs_streams.engine.round import Round
from hcrs_streams.events.quantities import format_time
from hcrs_streams.events.reasons import Rejected, Rule
from hcrs_streams.policy import checks, prices
from hcrs_streams.policy.hosts import NEVER_MS, REGION, Host, Workload, domain_of
from hcrs_streams.policy.world import World


def answer_early_work(round_: Round, workload: Workload) -> None:
    """Reserve a node for work before its `not_before`, if it asks for one or its deadline leaves no slack."""
    timing = workload.timing
    assert timing and timing.not_before is not None
    if _reserve(round_, workload):
        return
    if timing.reserve:
        message = "no owned node that it may use is sure to have room for the whole window"
        round_.status(
            "rejection", workload, Rejected.NO_RESERVATION, _obstacle(round_.state.world, workload) or message
        )
    else:
        start = {"estimated_start": format_time(timing.not_before)}
        round_.status(
            "pending", workload, Rule.NOT_BEFORE, "waits for its not_before; no room is reserved", start
        )


def _reserve(round_: Round, workload: Workload) -> bool:
    timing, world = workload.timing, round_.state.world
    is_wanted = timing and (
        timing.reserve or (timing.reserve is None and workload.latest_start_ms == timing.not_before)
    )
    hosts = _choose(world, workload.peers) if is_wanted and not _obstacle(world, workload) else None
    for peer, host in zip(workload.peers, hosts, strict=True) if hosts else ():
        start_ms, end_ms, _ = peer.claim
        more = {"host": host.name, "estimated_start": format_time(start_ms)}
        replica = {} if peer.replica is None else {"replica": peer.replica}
        round_.status(
            "pending",
            peer,
            Rule.RESERVED,
            f"{host.name} is reserved until {format_time(end_ms)}",
            more | replica,
        )
    return bool(hosts)


def reserve_again(round_: Round) -> None:
    """After the fleet has changed, for work that asked for a reservation and has lost it."""
    queue = round_.state.queue
    for workload in sorted(
        queue.wake_timers.due(NEVER_MS) if Rule.NOT_BEFORE in queue.pending_by_reason else (),
        key=lambda w: w.serial,
    ):
        if (
            workload.reason == Rule.NOT_BEFORE
            and not workload.replica
            and workload.timing
            and workload.timing.reserve
        ):
            _reserve(round_, workload)


def _obstacle(world: World, workload: Workload) -> str | None:
    spec = workload.spec
    if checks.is_unpromisable(world, spec):
        return "a budget, or a resource that a site shares, cannot be promised ahead"
    if spec.terms.near:
        return "what it asks to be near may be elsewhere by then"
    if checks.allowance(world, spec)[0] < len(workload.peers):
        return "it would take the tenant over its quota, which counts a reservation from now"
    return None


def _choose(world: World, replicas: list[Workload]) -> list[Host] | None:
    """The cheapest nodes, the smallest first."""
    spec = replicas[0].spec
    costs = {
        host: prices.hourly_cost(world, spec, host, host.weight(spec.need))
        for host in world.hosts.values()
        if host.rented_ms is None and not checks.fixed_refusal(world, spec, host)
    }
    hosts = sorted(
        (h for h in costs if not checks.over_ceiling(spec, costs[h])),
        key=lambda h: (costs[h], h.capacity, h.serial),
    )
    regions = dict.fromkeys(host.family[REGION] for host in hosts)
    parts = (
        ([host for host in hosts if host.family[REGION] == r] for r in regions)
        if spec.terms.gang
        else [hosts]
    )
    return next(filter(None, (_fill(world, replicas, part) for part in parts)), None)


def _fill(world: World, replicas: list[Workload], hosts: list[Host]) -> list[Host] | None:
    spread, chosen = replicas[0].spec.terms.spread, list[Host]()
    in_domain: Counter[str] = Counter()
    for host in hosts:
        trial, domain = host.without([]), domain_of(spread.over, host.name, host.family) if spread else ""
        while not (spread and in_domain[domain] >= spread.max):
            replica = replicas[len(chosen)]
            if checks.booking_refusal(world, replica, trial):
                break
            trial.booked[replica.key] = replica
            in_domain[domain] += 1
            chosen.append(host)
            if len(chosen) == len(replicas):
                return chosen
    return None


def keep_promises(round_: Round, host: Host) -> None:
    """After the host or the policy has changed: move the reservations that it can no longer keep, the latest first."""
    world = round_.state.world
    # Replicas on one host are alike, so one stands for all.
    for workload in sorted({w.name: w for w in host.booked.values()}.values(), key=lambda w: -w.serial):
        if not checks.keeps_promise(world, workload, host):
            round_.status(
                "pending", workload, Rule.NOT_BEFORE, f"{host.name} can no longer keep its reservation"
            )
            _reserve(round_, workload)


def _stand_together(gang: list[Workload]) -> bool:
    """Whether its nodes are still in one region, and as far apart as its spread asks."""
    hosts, spread = [peer.booked for peer in gang if peer.booked], gang[0].spec.terms.spread
    if len({host.family[REGION] for host in hosts}) > 1:
        return False
    return (
        not spread
        or max(Counter(domain_of(spread.over, h.name, h.family) for h in hosts).values()) <= spread.max
    )


def start_reserved(round_: Round, gate: Gate, workload: Workload) -> None:
    """After an outage the window has slipped, and its lease could run into the next reservation."""
    if round_.now_ms > workload.claim.start_ms:
        round_.status(
            "pending", workload, Rule.CAPACITY, "its reservation began while the scheduler was down"
        )
        return
    if workload.spec.terms.gang and not _stand_together(workload.peers):
        round_.status(
            "pending", workload, Rule.CAPACITY, "its reserved nodes have changed their region or zone"
        )
        return
    for peer in workload.peers:
        if (host := peer.booked) and not gate.start(round_, peer, host, tightest_devices(host, peer.spec)):
            round_.status("pending", peer, Rule.CAPACITY, f"{host.name} could not keep its reservation")
