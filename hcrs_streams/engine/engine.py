"""The scheduler as a pure state machine: it reads no clock, socket or global random source."""

from collections.abc import Iterable
from operator import attrgetter

from hcrs_streams.engine import advice, bookings, datasets, moves, os_balance, reports, switches, warm
from hcrs_streams.engine.orders import Orders
from hcrs_streams.engine.placement import Placer
from hcrs_streams.engine.rebalance import Rebalancer
from hcrs_streams.engine.round import Round
from hcrs_streams.engine.state import State
from hcrs_streams.events.codec import Input
from hcrs_streams.events.quantities import parse_time
from hcrs_streams.events.reasons import Rejected, Released, Rule
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import NEVER_MS
from hcrs_streams.policy.prices import MIN_BILLED_MS

_by_serial = attrgetter("serial")


class Engine:
    def __init__(self, state: State, adapts: bool = True) -> None:
        """A look ahead may do without `adapts`: the periodic analyses, which would fill its every hour."""
        self._adapts = adapts
        self.state, state.is_followed = state, True
        self.placer = Placer(state)
        self.rebalancer = Rebalancer(self.placer.asker)

    def next_timer_ms(self) -> int | None:
        state, world = self.state, self.state.world
        queue = state.queue
        timers = (
            state.lease_timers,
            queue.wake_timers,
            queue.give_up_timers,
            state.parking_timers,
            state.data_timers,
        )
        instants = [at_ms for each in timers if (at_ms := each.next_ms()) is not None]
        paid = ((host.rented_ms or 0) + MIN_BILLED_MS for host in state.idle_instances.values())
        instants += [
            at_ms for at_ms in (*paid, state.wanted_warm().again_ms) if at_ms and at_ms > state.now_ms
        ]
        instants += (*world.set_aside.values(), *state.paused.values(), *switches.timeouts(state).values())
        instants += [moves.handover_end_ms(state, old) for old in state.leaving.values()]
        if queue and world.accounts:
            instants.append(state.next_period_ms)
        if state.recommendations and Rule.APPROVAL in queue.pending_by_reason and self._adapts:
            instants.append(parse_time(next(iter(state.recommendations.values()))["expires"]))
        periods = (
            state.movable_running and world.policy.rebalance.max_moving and world.policy.rebalance.every,
            world.policy.os_balance and world.policy.os_balance.every,
        )
        instants += [(state.now_ms // period + 1) * period for period in periods if period and self._adapts]
        return min(instants, default=None)

    def step(self, now_ms: int, events: Iterable[Input], takeover: bool = False) -> Round:
        """Expire, apply the events, place. A takeover expires nothing, as renewals may still be waiting."""
        state, is_new_period = self.state, now_ms >= self.state.next_period_ms
        round_ = Round(state, now_ms)
        round_.retry_all, orders = is_new_period, Orders(round_, self.placer)
        if not takeover:
            self._end_leases(round_)
            self._wake(round_, orders)
            moves.end_handovers(round_)
            switches.time_out(round_)
            datasets.keep_time(orders)
        reports.resume(round_)
        self._end_waits(round_, too_late_only=True)
        for given in events:
            if given.type == "manifest":
                orders.manifest(given)
            else:
                self._event(round_, orders, given)
        datasets.settle_all(round_)
        if round_.fleet_changed:
            bookings.reserve_again(round_)
        self.placer.place(round_)
        self._end_waits(round_, too_late_only=False)
        for parked in sorted(state.parking_timers.due(now_ms), key=lambda p: (p.given.key, p.given.event.id)):
            orders.give_up(parked)
        if self._adapts and not takeover:
            self.rebalancer.run(round_)
            os_balance.analyse(round_)
        switches.reprovision_drained(round_)
        self._retire_instances(round_)
        self.placer.place(round_)
        advice.recommend_purchases(round_, self.placer.asker)
        return round_

    def _event(self, round_: Round, orders: Orders, given: Input) -> None:
        if given.type in ("renew", "approve"):
            datasets.settle_all(round_)  # These may place work before the round ends.
        match given.type:
            case "complete" | "renew":
                orders.order(given)
            case "validation":
                orders.validation(given)
            case "node" | "heartbeat" | "silence":
                reports.host(orders, given)
            case "instance":
                reports.instance(orders, given)
            case "execution":
                reports.execution(orders, given)
            case "requests":
                reports.requests(round_, given)
            case "switch":
                switches.order(round_, given)
            case "approve":
                actions = {"moves": self.rebalancer.approved, "switches": os_balance.approved}
                advice.approve(round_, given, self.placer, actions)
            case "dataset":
                datasets.declare(orders, given)
            case _:
                self._fact(round_, orders, given)

    def _end_leases(self, round_: Round) -> None:
        for workload in sorted(self.state.lease_timers.due(round_.now_ms), key=_by_serial):
            expires_ms = workload.expires_ms or NEVER_MS
            if workload.simulated_end_ms <= min(round_.now_ms, expires_ms):
                round_.release(workload, Released.COMPLETED)
            elif expires_ms <= round_.now_ms:
                round_.release(workload, Released.EXPIRED)
            else:
                round_.renew(workload, workload.expires_ms)

    def _wake(self, round_: Round, orders: Orders) -> None:
        """Work reaches its `not_before`, or the last moment at which to rent."""
        for workload in sorted(self.state.queue.wake_timers.due(round_.now_ms), key=_by_serial):
            if workload.wake_ms is not None and workload.wake_ms <= round_.now_ms:
                round_.note({"type": "wake", "tenant": workload.spec.tenant, "workload": workload.id})
                if workload.booked:
                    bookings.start_reserved(round_, self.placer.asker.gate, workload)
                orders.admit(workload)

    def _end_waits(self, round_: Round, too_late_only: bool) -> None:
        for workload in sorted(self.state.queue.give_up_timers.due(round_.now_ms), key=_by_serial):
            latest_ms = workload.latest_start_ms or NEVER_MS
            if workload.line and (latest_ms < round_.now_ms or not too_late_only):
                reason = Rejected.DEADLINE if latest_ms <= round_.now_ms else Rejected.MAX_WAIT
                limit = "in time for its deadline" if reason is Rejected.DEADLINE else "within max_wait"
                round_.status(
                    "rejection", workload, reason, f"found no place {limit}; it waited for: {workload.reason}"
                )

    def _retire_instances(self, round_: Round) -> None:
        """An idle instance is kept through its first minute, which is paid for anyway."""
        kept = warm.keep_warm(round_, self.placer.asker, self.placer.forecaster.index)
        for host in sorted(self.state.idle_instances.values(), key=_by_serial):
            if host in kept:
                continue
            if host.state == "down" or (host.rented_ms or 0) + MIN_BILLED_MS <= round_.now_ms:
                round_.decide("deprovision", {"host": host.name})
                is_limited = self.state.world.offers[host.offer_key].event.limit is not None
                round_.retry_all |= is_limited or host.benefit_cores > 0

    def _fact(self, round_: Round, orders: Orders, given: Input) -> None:
        state = self.state
        is_news = given.type not in ("tick", "forecast", "storage") and not (
            given.type == "verdict" and given.event.subject not in state.world.open_regions
        )
        round_.accept(given)
        round_.retry_all |= is_news
        round_.tiers_changed |= given.type in ("policy", "storage", "verdict")
        if given.type == "policy":
            round_.has_new_policy = True
            for workload in [w for w in state.workloads.values() if not w.host]:
                if state.workloads.get(workload.key) is workload and (
                    verdict := checks.inadmissible(state.world, workload)
                ):
                    round_.status("rejection", workload, *verdict)
            reports.review(orders, list(state.hosts.values()))
            orders.unpark_uncovered()
        elif given.type in ("latency", "egress", "verdict") and is_news and state.queue.wake_timers.next_ms():
            for host in [host for host in state.hosts.values() if host.booked]:
                bookings.keep_promises(round_, host)
