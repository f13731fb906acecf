"""The one gate: nothing that is proposed gets recorded unless the plain rules agree."""

import logging
from collections.abc import Sequence
from typing import cast

from hcrs_streams.engine.round import Round
from hcrs_streams.events.codec import Json, Spec
from hcrs_streams.events.models import GPU, Vector, instance_name
from hcrs_streams.events.quantities import MICRO, MILLI
from hcrs_streams.events.reasons import Rule
from hcrs_streams.policy import checks, prices
from hcrs_streams.policy.catalog import SOURCE, Copy
from hcrs_streams.policy.hosts import Host, Workload, add
from hcrs_streams.policy.world import World
from hcrs_streams.solver.solver import Target

_TOO_DEAR = frozenset({Rule.COST_CEILING, Rule.BUDGET})
_JOINING = _TOO_DEAR | {Rule.APPROVAL, Rule.CAN_WAIT}
log = logging.getLogger(__name__)


def tightest_devices(host: Host, spec: Spec) -> list[int]:
    """The fullest GPUs that hold the request; too few, if there are not enough."""
    need = spec.need[GPU]
    roomy = (
        sorted((free, device) for device, free in enumerate(host.gpu_free()) if free >= min(need, MILLI))
        if need
        else []
    )
    return sorted(device for _, device in roomy[: -(-need // MILLI)])


class Gate:
    def __init__(self, world: World) -> None:
        self.world = world
        self.vetoes = 0

    def commit(self, round_: Round, target: Target, lines: Sequence[str], specs: Sequence[Spec]) -> int:
        """Start the first in each line that the target names; returns how many started."""
        queue, needs = round_.state.queue, [specs[index].need for index, _ in target.work]
        line, gpus = lines[target.work[0][0]], target.work[0][1]
        host = target.host or (self._rent(round_, target, queue.head(line), gpus) if line in queue else None)
        if not host:
            return 0
        weight, started = host.weight(cast(Vector, tuple(map(sum, zip(host.used, *needs, strict=True))))), 0
        for index, gpus in target.work:
            if peers := queue.get(lines[index]):
                started += self.start(round_, next(iter(peers.values())), host, gpus, weight)
        return started

    def start(
        self, round_: Round, workload: Workload, host: Host, gpus: list[int], weight: int = 0, cause: str = ""
    ) -> bool:
        """`weight` is that of all the host's work once this round has placed its part. A move has a `cause`."""
        state, world, spec = round_.state, self.world, workload.spec
        cost = prices.hourly_cost(world, spec, host, weight or host.weight(add(host.used, spec.need)))
        if self._vetoed(round_, workload, host, gpus, cost):
            return False
        expires_ms = workload.expires_ms if cause else spec.lease_ms and round_.now_ms + spec.lease_ms
        fields = state.grant(workload, host, gpus, expires_ms)
        if cause:
            fields |= {"replaces": workload.allocation, "cause": str(cause)}
        if spec.terms.near and (listing := world.dataset_of(spec)):
            copy = listing.copy or Copy(listing.region, SOURCE, listing.dataset.version)
            fields["dataset"] = {"id": listing.dataset.id, **copy._asdict()}
        fields["id"], fields["cost_per_hour"] = f"a-{world.cell}-{state.seq + 1}", cost / MICRO
        if spec.tenant in world.accounts:
            fields["budget_per_hour"] = prices.budget_rate(world, workload, host, cost, round_.now_ms) / MICRO
        if workload.run is not None:
            fields["run"] = workload.run
        if cluster := host.cluster:
            fields["cluster"] = cluster
        if priority := world.facts(spec).priority:
            fields["priority"] = priority
        if fields["classifications"] and checks.data_is_outside(world, spec):
            fields["flags"] = ["data_outside_zone"]
        round_.decide("allocation", fields, None if cause else workload.request_id, workload)
        hopeful = _TOO_DEAR if host.rented_ms is None else _JOINING
        if host.price and not hopeful.isdisjoint(state.queue.pending_by_reason):
            # With one more to share it or to keep it, the host may now be within reach.
            round_.roomier[host.name] = host
        return True

    def _vetoed(self, round_: Round, workload: Workload, host: Host, gpus: list[int], cost: int) -> bool:
        rule = checks.placement_refusal(self.world, workload, host, gpus, round_.now_ms)
        if rule := rule or checks.cost_refusal(self.world, workload, host, cost, round_.now_ms):
            self.vetoes += 1
            log.warning(
                "The strategy proposed %s for %s, against the rule %s", host.name, workload.name, rule
            )
        return bool(rule)

    def plan_instance(self, round_: Round, target: Target) -> Host | None:
        """None if its offer has sold out."""
        world = self.world
        assert target.offer
        offer = world.offers[target.offer]
        if not checks.may_rent(world, offer.event, False):
            return None
        # The zones of a gang are planned apart, so each may have counted on the same licences.
        with_benefit = target.with_benefit and checks.may_rent(world, offer.event, True)
        return prices.instance(world, "a new instance", 0, offer, round_.now_ms, with_benefit)

    def _rent(self, round_: Round, target: Target, first: Workload, gpus: list[int]) -> Host | None:
        if not (host := self.plan_instance(round_, target)):
            self.vetoes += 1
            return None
        cost = prices.hourly_cost(self.world, first.spec, host, host.weight(first.spec.need))
        return None if self._vetoed(round_, first, host, gpus, cost) else self.provision(round_, host)

    def provision(self, round_: Round, planned: Host) -> Host:
        """Rent an instance like the one planned, which the caller has held against `checks.may_rent`."""
        name = instance_name(self.world.cell, round_.state.seq + 1)
        region, zone, instance_type, purchase, os = planned.offer_key
        fields: Json = {"host": name, "region": region, "zone": zone or None, "instance_type": instance_type}
        fields |= {"purchase": purchase, "os": os, "price_per_hour": planned.price / MICRO}
        round_.decide("provision", fields | ({"hybrid_benefit": True} if planned.benefit_cores else {}))
        return round_.state.hosts[name]
