"""Places a round: all together where there is room for all, and turn by turn where there is not."""

from collections.abc import Iterable

import numpy as np

from hcrs_streams.engine import order as lines
from hcrs_streams.engine import warm
from hcrs_streams.engine.asking import Allowances, Asker
from hcrs_streams.engine.holds import Forecaster, Hold, as_claims, as_records, holds_of
from hcrs_streams.engine.host_index import HostIndex
from hcrs_streams.engine.order import Order
from hcrs_streams.engine.preemption import Preemptor
from hcrs_streams.engine.prospects import might_evict, within_quota
from hcrs_streams.engine.replicas import is_entangled
from hcrs_streams.engine.round import Round
from hcrs_streams.engine.state import State
from hcrs_streams.engine.walk import Walk
from hcrs_streams.policy.hosts import Host, Workload
from hcrs_streams.solver import outlook
from hcrs_streams.solver.search import search
from hcrs_streams.solver.solver import Solver

# The most workloads that are solved together.
MAX_BATCH = 10_000


class Placer:
    def __init__(self, state: State) -> None:
        self.state, self.asker, self.order = state, Asker(state), Order(state)
        index = HostIndex(state.world)
        self.forecaster, self.preemptor = Forecaster(state, index), Preemptor(state, index)

    @property
    def solver(self) -> Solver:
        return self.asker.solver

    @property
    def vetoes(self) -> int:
        """How many proposals the plain rules have refused. With the built-in strategies, none."""
        return self.asker.gate.vetoes

    def place(self, round_: Round) -> None:
        state, idle_ms = self.state, round_.now_ms - self.state.last_placed_ms
        self.asker.is_recovering = round_.has_interruptions
        while state.queue and (round_.has_changes or state.anchors_moved or self._holds_lapsed()):
            round_.retry_all, state.anchors_moved = round_.retry_all or state.anchors_moved, False
            self._pass(round_, idle_ms)
        round_.forget_changes()
        if not state.queue:
            self._record_holds(round_, {})
            if len(state.queue.touched) > 1000:
                self.order.start_over()

    def _holds_lapsed(self) -> bool:
        return len(holds_of(self.state)) < len(self.state.holds)

    def _record_holds(self, round_: Round, holds: dict[Workload, Hold]) -> None:
        if (records := as_records(holds)) != self.state.holds:
            round_.note({"type": "holds", "holds": records})

    def _pass(self, round_: Round, idle_ms: int) -> None:
        """Work that is evicted in one pass looks for a place in the next."""
        state, order = self.state, self.order
        fresh = list(dict.fromkeys(w.line for w in round_.arrived if w.line))
        holds, roomier, retry_all = holds_of(state), set(round_.roomier.values()), round_.retry_all
        freed = round_.freed_tenants
        is_stirred = bool(roomier or freed) or retry_all or self._holds_lapsed()
        if round_.fleet_changed or retry_all:
            order.table[lines.HOPELESS] = 0
        round_.forget_changes()
        self.solver.holds = as_claims(holds)
        if fresh and outlook.is_due(state.outlook, state.history, state.now_ms) and self.solver.looks_ahead():
            round_.note(outlook.survey_demand(self.solver, state.now_ms, state.outlook))
        is_all_new = not any(state.queue.head(line).reason for line in fresh)
        if is_all_new and (not is_stirred or len(fresh) == len(state.queue)):
            if state.world.policy.warm and all(map(self._is_plain, fresh)):
                self._onto_ready(round_, fresh)
                fresh = [line for line in fresh if line in state.queue]
            fresh = self._together(round_, fresh, idle_ms, contended=True)
            if not fresh and not self._holds_lapsed():
                return
        order.set_holds(holds)
        order.sync()
        roomier |= {state.hosts[name] for held in state.holds for name in held["hosts"]}
        fresh = [line for line in fresh if line in state.queue]
        sure = list(state.queue) if retry_all else self._worth_a_try(fresh, freed, roomier)
        renting = self._able_to_rent(sure)
        walk = Walk(round_, self.asker, order, self.forecaster, self.preemptor, roomier)
        walk.run(fresh, set(sure) - set(renting), renting)
        self._record_holds(round_, walk.holds)
        if left := self._together(round_, renting, idle_ms, contended=False):
            order.set_holds(walk.holds)
            order.sync()
            evicted, walk = walk.evicted, Walk(round_, self.asker, order, self.forecaster, self.preemptor, ())
            walk.run(left, left, ())
            walk.evicted += evicted
            self._record_holds(round_, walk.holds)
        round_.arrived += walk.evicted

    def _onto_ready(self, round_: Round, fresh: list[str]) -> None:
        """Work for which room is kept warm takes that room, rather than wait for a cheaper instance to boot."""
        state, asker, rules = self.state, self.asker, self.state.world.policy.warm
        wanted = state.wanted_warm().slots
        names = self._in_line(line for line in fresh if line in wanted)
        if not (names and rules) or any(
            state.world.facts(state.queue.head(n).spec).has_allowance for n in names
        ):
            return
        rented = (host for hosts in state.world.rented.values() for host in hosts.values() if not host.is_up)
        booting = [
            h
            for h in rented
            if state.world.hears_instances or (h.rented_ms or 0) + rules.boot_time > state.now_ms
        ]
        for line in names:
            specs, problem = asker.pose([line], [min(wanted[line], len(state.queue[line]))], [line])
            dear = warm.room_for(state, self.forecaster.index, line, wanted[line]).dear
            with self.solver.closing(problem, [*booting, *dear]):
                jobs, surveys = self.solver.solve(problem, 0, in_order=False)
            with asker.explained(round_, specs, surveys):
                for target in self.solver.targets(jobs):
                    asker.gate.commit(round_, target, [line], specs)

    def _worth_a_try(self, fresh: list[str], freed: set[str], roomier: set[Host]) -> list[str]:
        """Lines that may start although no host that they fit has gained room."""
        order, table = self.order, self.order.table
        tenants = [order.tenants[tenant] for tenant in freed if tenant in order.tenants]
        wanted = (table[lines.OVER_ALLOWANCE] > 0) & np.isin(table[lines.TENANT], tenants, kind="sort")
        wanted = (wanted & within_quota(order)) | might_evict(order, roomier, self.preemptor.lowest_priority)
        return list({*fresh, *(order.lines[column] for column in np.flatnonzero(wanted))})

    def _is_plain(self, line: str) -> bool:
        """Whether it can be solved with others, without regard to whose turn it is."""
        world, head = self.state.world, self.state.queue.head(line)
        facts = world.facts(head.spec)
        if facts.has_allowance and head.spec.tenant in self.state.queue.pending_by_tenant:
            return False
        if world.policy.queue.evict == "before_renting" and self.preemptor.may_evict(facts.priority):
            return False
        return head.spec.is_simple or not is_entangled(world, head)

    def _in_line(self, names: Iterable[str]) -> list[str]:
        queue, world = self.state.queue, self.state.world
        return sorted(
            names, key=lambda line: (-world.priority_of((head := queue.head(line)).spec), head.serial)
        )

    def _able_to_rent(self, names: list[str]) -> list[str]:
        """These take nothing from others by going last, and are packed better together."""
        plain = self._in_line(
            line for line in names if self._is_plain(line) and not self.asker.is_patient(line)
        )
        if not plain or not self.state.world.offers:
            return []
        surveys = search(self.asker.pose(plain, [1] * len(plain))[1], placing=False).surveys
        renting = [
            line for line, choices in zip(plain, surveys["choices"].tolist(), strict=True) if choices < 0
        ]
        # A tenant's other work could take its quota or its budget first.
        queue, world = self.state.queue, self.state.world
        others = (queue.head(line).spec for line in set(names) - set(renting))
        contended = {spec.tenant for spec in others if world.facts(spec).has_allowance}
        return [line for line in renting if queue.head(line).spec.tenant not in contended]

    def _together(self, round_: Round, names: list[str], idle_ms: int, contended: bool) -> list[str]:
        """Solve lines as one, and return those left. If `contended`, a batch starts only if all of it can."""
        queue, asker = self.state.queue, self.asker
        if contended and not all(map(self._is_plain, names)):
            return names
        # Only a plan that would reach into the buffer is cut short there, and the rest then keeps off it.
        is_at_buffer = False
        while names := self._in_line(line for line in names if line in queue):
            batch, counts, allowances, room = [], [], Allowances(self.state), MAX_BATCH
            for line in names:
                wanted = min(room, len(queue[line]))
                count, _ = allowances.take(queue.head(line).spec, wanted)
                if contended and count < wanted:
                    return names
                if count:
                    batch.append(line)
                    counts.append(count)
                    room -= count
            if not batch:
                break
            specs, problem = asker.pose(batch, counts, keeps_buffer=is_at_buffer)
            jobs, surveys = self.solver.solve(problem, idle_ms, in_order=False)
            if contended and (jobs["site"] < 0).any():
                break
            targets, buffer = self.solver.targets(jobs), None if is_at_buffer else asker.buffer()
            trimmed = buffer.trimmed(targets, specs) if buffer else None
            targets = targets if trimmed is None else trimmed
            with asker.explained(round_, specs, surveys):
                started = sum(asker.gate.commit(round_, target, batch, specs) for target in targets)
            is_at_buffer |= trimmed is not None
            if not started and trimmed is None:
                break
        return names
