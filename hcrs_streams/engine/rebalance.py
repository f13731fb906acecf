"""Moves `movable` work: where that pays after the cost of the move, or where its latency demands it."""

import random
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from hcrs_streams.engine import advice
from hcrs_streams.engine.asking import Allowances, Asker
from hcrs_streams.engine.move_plans import Plan, Planner
from hcrs_streams.engine.moves import overlap_ms
from hcrs_streams.engine.round import Round
from hcrs_streams.engine.service_levels import is_breaching
from hcrs_streams.events.quantities import HOUR_MS
from hcrs_streams.events.reasons import Cause
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import NEVER_MS, REGION, Family, Host, Job, Workload
from hcrs_streams.solver.rearrange import Brief, rearrange

# One look weighs so many workloads with their hosts, and so many other nodes and other instances.
MOVERS, OTHERS = 300, 150
# Looks are this far apart at least, once no work has come or gone for an hour.
RESTING_MS = 600_000
# Work whose moves have failed so often stays where it is.
MOST_FAILURES = 3
# A look is made at most so often in a round, each time without the work that the rules kept back.
TRIES = 3


def _told(round_: Round) -> set[str]:
    """What open recommendations would move, the hosts that it would go to as `@serial`, and what is `scarce`."""
    return {word for subject in advice.open_subjects(round_, "moves") for word in subject.split()}


def _is_spoken_of(host: Host, told: Collection[str]) -> bool:
    """Nothing is sent where a recommendation would take work away, or has promised the room."""
    return bool(told) and (f"@{host.serial}" in told or any(w.allocation in told for w in host.work.values()))


def _will_hold(host: Host, need: list[int]) -> bool:
    """Whether it has that much free, or might once its handovers have ended."""
    has_room = all(n <= size - used for n, size, used in zip(need, host.capacity, host.used, strict=False))
    return has_room or any(workload.is_leaving for workload in host.work.values())


class Rebalancer:
    """Its choices are seeded by the round's time, so they are the same in a rerun."""

    def __init__(self, asker: Asker) -> None:
        self.asker, self.state, self.world = asker, asker.state, asker.state.world
        self.planner = Planner(asker)

    def run(self, round_: Round) -> None:
        rules = self.world.policy.rebalance
        if not (self.state.movable_running and rules.max_moving):
            return
        for workload in round_.breaching:
            self._relieve(round_, workload)
        is_due = round_.has_reached(rules.every) and not self._rests(rules.every)
        vacated = {host for host in round_.vacated if host.work or host.is_standing}
        refused: set[Workload] = set()
        for _ in range(TRIES if is_due or vacated else 0):
            told, known = _told(round_), len(refused)
            # Between looks, only the room that handovers have left is given away.
            for plan in self._plans(replace(self._look(told, vacated, refused), effort=1 if is_due else 0.1)):
                refused.update(plan.refused)
                is_promised = not told.isdisjoint(plan.change.scarce)
                if plan.places and not is_promised and (is_due or not vacated.isdisjoint(plan.change.places)):
                    self._propose(round_, plan)
            if len(refused) == known:
                return

    def _rests(self, every_ms: int) -> bool:
        now_ms = self.state.now_ms
        is_between = now_ms // RESTING_MS == (now_ms - every_ms) // RESTING_MS
        return is_between and all(now_ms - host.changed_ms > HOUR_MS for host in self.state.hosts.values())

    def _may_move(self, workload: Workload) -> bool:
        if not (workload.host and checks.is_movable(workload)):
            return False
        rules, now_ms = self.world.policy.rebalance, self.state.now_ms
        # What made a move fail is given time to pass.
        stay_ms = (
            max(rules.minimum_stay, rules.start_timeout * workload.failed_moves) if workload.moved_ms else 0
        )
        return bool(
            now_ms - workload.placed_ms >= max(1, stay_ms)
            and workload.failed_moves < MOST_FAILURES
            and (workload.expires_ms or NEVER_MS) - now_ms > 2 * overlap_ms(self.world)
            # Without its agent's word that it has started, no handover could wait for that word again.
            and (workload.started_ms or workload.run is None or not workload.host.beating)
        )

    def _may_save(self, workload: Workload) -> bool:
        """Work that others are near stays, since they would be left behind."""
        followed = self.state.followers
        return self._may_move(workload) and not (
            workload.is_pinned or (followed and workload.name in followed)
        )

    # What a look takes in

    def _draw(self, first: Collection[Host]) -> list[Host]:
        """Ready hosts that will stay. Those where work has lately come or gone tend to be first."""
        now_ms = self.state.now_ms
        rng = random.Random(now_ms)
        ready = (host for host in self.state.hosts.values() if host.state == "ready")
        hosts = [host for host in ready if host.is_standing or not host.is_vacant]
        quiet_hours = {host: min(4, (now_ms - host.changed_ms) / HOUR_MS) for host in hosts}
        hosts.sort(key=lambda host: (host not in first) * rng.random() * (0.1 + quiet_hours[host]))
        return hosts

    def _look(self, told: set[str], first: Collection[Host], refused: set[Workload]) -> Brief:
        hosts = self._draw(first)
        work = (w for host in hosts for w in host.work.values() if w.spec.terms.movable)
        free = (w for w in work if self._may_save(w) and not (w.allocation in told or w in refused))
        return self._brief(list(islice(self._admitted(free), MOVERS)), hosts, told)

    def _admitted(self, work: Iterable[Workload]) -> Iterator[Workload]:
        """What quotas let move at once. Of the replicas with a spread, those of one host."""
        allowances, homes = Allowances(self.state), dict[Job, Host | None]()
        for workload in work:
            job = workload.job if workload.spec.terms.spread else None
            is_apart = job and homes.setdefault(job, workload.host) is not workload.host
            if not is_apart and allowances.take(workload.spec, 1)[0]:
                yield workload

    def _brief(self, work: list[Workload], drawn: list[Host], told: Collection[str] = ()) -> Brief:
        state, policy = self.state, self.world.policy
        homes = dict.fromkeys(workload.host for workload in work if workload.host)
        least = [min(needs) for needs in zip(*(workload.spec.need for workload in work), strict=True)]
        hosts = []
        # Work may wait for room on a node rather than on an instance, and among equals the lot decides.
        for is_standing in (True, False):
            others = (h for h in drawn if h.is_standing == is_standing and h not in homes)
            roomy = (h for h in others if _will_hold(h, least))
            some = [*(h for h in homes if h.is_standing == is_standing), *islice(roomy, OTHERS)]
            hosts += random.Random(state.now_ms).sample(some, len(some))
        held = {name for hold in state.holds for name in hold["hosts"]}
        return Brief(
            state.now_ms,
            state.outlook,
            hosts,
            work,
            overlap_ms(self.world),
            most_moved=policy.rebalance.max_moving - len(state.leaving),
            ending={old.host for old in state.leaving.values() if old.host and old.host.is_vacant}
            | {host for host in state.idle_instances.values() if not policy.warm},
            closed={host for host in hosts if host.booked or host.name in held or _is_spoken_of(host, told)},
            # A change that has two steps pays only with the second, which nobody could approve beforehand.
            at_once=not {"moves", "purchases"}.isdisjoint(policy.advisory),
        )

    def _plans(self, brief: Brief) -> Iterator[Plan]:
        """Each is checked when its turn comes, against what the earlier ones have left."""
        if brief.work and brief.most_moved > 0:
            yield from map(self.planner.plan, rearrange(self.asker.solver, brief))

    # The SLA rule

    def _relieve(self, round_: Round, workload: Workload, is_approved: bool = False) -> None:
        """To a region nearer its data if there is one, and otherwise to another host that is no farther."""
        if not (self._may_move(workload) and is_breaching(workload, round_.now_ms) and workload.host):
            return
        home = self.world.home_of(workload.spec)

        def rtt_us(family: Family) -> float:
            known = self.world.rtt_us(home, family[REGION]) if home else 0
            return float("inf") if known is None else known

        now_us = rtt_us(workload.host.family)
        brief = replace(self._brief([workload], self._draw(())), at_once=True, must_leave=True)
        for is_barred in (lambda family: rtt_us(family) >= now_us, lambda family: rtt_us(family) > now_us):
            for plan in self._plans(replace(brief, is_barred=is_barred)):
                if plan.places:
                    if is_approved or workload.allocation not in _told(round_):
                        self._propose(round_, plan, Cause.SLA, is_approved)
                    return

    # Acting

    def _propose(
        self, round_: Round, plan: Plan, cause: Cause | None = None, is_approved: bool = False
    ) -> None:
        """Carry it out or, in advisory mode, recommend it."""
        advisory, gate = self.world.policy.advisory, self.asker.gate
        moves = [
            (w, to, gpus, cause or plan.cause(w, to))
            for to, placed in plan.places.items()
            for w, gpus in placed
        ]
        if not is_approved and ("moves" in advisory or ("purchases" in advisory and plan.rents)):
            self._recommend(round_, plan, moves[0][3])
            return
        hosts = {place: place if place.name else gate.provision(round_, place) for place in plan.places}
        for workload, place, gpus, why in moves:
            gate.start(round_, workload, hosts[place], gpus, cause=why)

    def _recommend(self, round_: Round, plan: Plan, cause: Cause) -> None:
        first, *others = work = plan.work
        what = first.name + f" and {len(others)} more" * bool(others)
        places = (host.name or f"a new {host.offer_key[2]} in {host.offer_key[0]}" for host in plan.places)
        message = f"move {what} to {', '.join(places)}"[:300] + f" ({cause.replace('_', ' ')})"
        words = [cause, *(w.allocation or "" for w in work), *(f"@{h.serial}" for h in plan.places if h.name)]
        words += sorted(plan.change.scarce)
        advice.recommend(round_, "moves", " ".join(words), message, self.planner.saving_per_hour(plan))

    def approved(self, round_: Round, subject: str) -> None:
        cause, *words = subject.split()
        work = [w for word in words if (w := self.state.allocated(word))]
        if work and cause == Cause.SLA:
            self._relieve(round_, work[0], is_approved=True)
            return
        free = self._admitted(w for w in work if self._may_save(w) and w.host and w.host.state == "ready")
        promised = [host for host in self.state.hosts.values() if f"@{host.serial}" in words]
        for plan in self._plans(replace(self._brief(list(free), self._draw(promised)), is_approved=True)):
            if plan.places:
                self._propose(round_, plan, is_approved=True)
