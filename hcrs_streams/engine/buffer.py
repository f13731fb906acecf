"""Owned room that is held back for the work that spot is expected to lose within the hour."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hcrs_streams.engine.state import State
from hcrs_streams.events.codec import Spec
from hcrs_streams.events.models import CPU
from hcrs_streams.events.quantities import MICRO, MILLI
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import OWNED, PURCHASE, Family
from hcrs_streams.solver.solver import Solver, Target


class Buffer(NamedTuple):
    """The nodes that such work could use, and how many of their free millicores are not held back."""

    families: list[Family]
    spare: float

    def trimmed(self, targets: list[Target], specs: Sequence[Spec]) -> list[Target] | None:
        """The part of a plan that takes the spare room; None if the whole plan leaves the buffer alone."""
        spare, kept = self.spare, []
        for target in targets:
            if target.host and target.host.family in self.families:
                work = [job for job in target.work if (spare := spare - specs[job[0]].need[CPU]) >= 0]
                kept += [replace(target, work=work)] * bool(work)
        return kept if spare < min(0, self.spare) else None


def buffer_of(state: State, solver: Solver) -> Buffer | None:
    """As of the solver's last `sync`. The oldest instance in use of each pool stands for the pool."""
    world = state.world
    if not (world.hears_instances and world.policy.spot.buffer):
        return None
    owned = [family for family in solver.tables.masks.families if family[PURCHASE] == OWNED]
    loss, families = 0, set[Family]()
    for key, hosts in world.rented.items():
        if key[3] == "spot" and (first := next((host for host in hosts.values() if host.work), None)):
            spec = next(iter(first.work.values())).spec
            suited = [f for f in owned if not checks.family_refusal(world, spec, f) and solver.has_hosts(f)]
            loss += (
                bool(suited) * len(hosts) * first.capacity[CPU] * world.pools.expected_loss(key, state.now_ms)
            )
            families.update(suited)
    held = loss // MICRO // MILLI * MILLI
    return Buffer(list(families), solver.free_cpu(families) - held) if held else None
