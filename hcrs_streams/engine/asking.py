"""Puts lines of waiting work to the solver, within their tenants' quotas and budgets."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from hcrs_streams.engine.buffer import Buffer, buffer_of
from hcrs_streams.engine.gate import Gate
from hcrs_streams.engine.lines import PATIENT as PATIENT_LINE
from hcrs_streams.engine.lines import URGENT
from hcrs_streams.engine.round import Round
from hcrs_streams.engine.state import State
from hcrs_streams.events.codec import Spec
from hcrs_streams.events.models import CPU, STORAGE
from hcrs_streams.events.quantities import MICRO
from hcrs_streams.events.reasons import Rule
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import PURCHASE, Workload, lease_end
from hcrs_streams.solver import tuning
from hcrs_streams.solver.layout import OWNED_ONLY, PATIENT, UNAPPROVED, Array, Problem
from hcrs_streams.solver.solver import Solver

# Work that can wait rents early if the rent falls to this part of what it was.
BARGAIN = 0.9


class Allowances:
    """What tenants' quotas and token budgets hold, as a batch is drawn up."""

    def __init__(self, state: State) -> None:
        self.world = state.world
        self._promised: dict[str, list[int]] = defaultdict(lambda: [0] * 5)

    def take(self, spec: Spec, wanted: int) -> tuple[int, Rule]:
        """How many of those wanted may start, and the rule that stops the rest."""
        if not self.world.facts(spec).has_allowance:
            return wanted, Rule.QUOTA
        promised = self._promised[spec.tenant]
        count, rule = checks.allowance(self.world, spec, promised)
        count = min(count, wanted)
        for n, amount in enumerate((*spec.need, spec.terms.tokens or 0)):
            promised[n] += count * amount
        return count, rule


class Asker:
    def __init__(self, state: State) -> None:
        self.state, self.gate = state, Gate(state.world)
        # The line for which an operator has just approved renting, and how many of it are left to wait.
        self._approved: str | None = None
        self._unapproved = 0
        # Whether this round has work that was interrupted, which is what the owned buffer is for.
        self.is_recovering = False

    @contextmanager
    def approving(self, line: str, count: int) -> Iterator[None]:
        self._approved, self._unapproved = line, max(0, len(self.state.queue[line]) - count)
        try:
            yield
        finally:
            self._approved = None

    @cached_property
    def solver(self) -> Solver:
        return Solver(self.state.world, self.state.history)

    def is_patient(self, line: str) -> bool:
        """Under a quota or a budget, work that waited for the last moment might then not all be allowed."""
        if line == self._approved:
            return False
        if not line.endswith(PATIENT_LINE) or (head := self.state.queue.head(line)).wake_ms is None:
            return False
        return not (self.state.world.facts(head.spec).has_allowance or head.spec.named)

    def pose(
        self,
        lines: Sequence[str],
        counts: Sequence[int],
        owned_only: Collection[str] = (),
        keeps_buffer: bool = True,
    ) -> tuple[list[Spec], Problem]:
        state = self.state
        heads = [state.queue.head(line) for line in lines]
        specs = [head.spec for head in heads]
        problem = self.solver.pose(state.now_ms, state.outlook, specs, counts)
        is_advisory = "purchases" in state.world.policy.advisory
        if state.movable_running and "moves" not in state.world.policy.advisory:
            self._shorten_stays(problem, heads)
        approved = len(state.queue.get(self._approved or "", ())) - self._unapproved
        for row, line in enumerate(lines):
            if line == self._approved and approved > 0:
                problem.classes[row]["count"] = count = min(approved, counts[row])
                approved -= count
            elif is_advisory:
                problem.classes[row]["renting"] = UNAPPROVED
            elif line in owned_only:
                problem.classes[row]["renting"] = OWNED_ONLY
            elif self.is_patient(line):
                problem.classes[row]["renting"] = PATIENT
                problem.classes[row]["bargain"] = BARGAIN * heads[row].cost / MICRO
        if state.world.accounts:
            self._cap_by_budget(problem, specs, counts)
        if (
            keeps_buffer
            and (buffer := self.buffer())
            and problem.classes["need"][:, CPU] @ counts > buffer.spare
        ):
            problem = self.solver.as_last_resort(
                problem, buffer.families.__contains__, list(range(len(lines)))
            )
        if rows := [row for row, line in enumerate(lines) if URGENT in line]:
            problem = self.solver.as_last_resort(problem, lambda family: family[PURCHASE] == "spot", rows)
        return specs, problem

    def _shorten_stays(self, problem: Problem, work: list[Workload]) -> None:
        """Work that is cheap to move is placed for the near future alone."""
        rows = [n for n, w in enumerate(work) if checks.is_movable(w) and not w.spec.need[STORAGE]]
        if rows and self.state.world.policy.rebalance.max_moving:
            hours = problem.classes["hours"]
            hours[rows] = np.minimum(hours[rows], tuning.STAY_HOURS)

    def buffer(self) -> Buffer | None:
        return None if self.is_recovering else buffer_of(self.state, self.solver)

    def _cap_by_budget(self, problem: Problem, specs: list[Spec], counts: Sequence[int]) -> None:
        """What is left of a budget becomes an hourly rate, at which the whole batch stays within it."""
        world, now_ms = self.state.world, self.state.now_ms
        for tenant in {spec.tenant for spec in specs} & world.accounts.keys():
            rows = [row for row, spec in enumerate(specs) if spec.tenant == tenant]
            spans = [(counts[row], now_ms, lease_end(specs[row], now_ms)) for row in rows]
            budget = world.tenant(tenant).budget
            if budget and (most := world.accounts[tenant].ceiling(budget, spans)) is not None:
                problem.classes["budget"][rows] = float(most)

    @contextmanager
    def explained(self, round_: Round, specs: Sequence[Spec], surveys: Array) -> Iterator[None]:
        """Record the survey ahead of the decisions made inside, if there are any."""
        start, records = len(round_.records), list(self.solver.explain(specs, surveys))
        yield
        if len(round_.records) > start:
            round_.records[start:start] = records
