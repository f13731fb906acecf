"""Advisory mode: an action becomes a recommendation, and an operator's approval carries it out."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from hcrs_streams.engine.asking import Allowances, Asker
from hcrs_streams.engine.holds import as_claims, holds_of
from hcrs_streams.engine.placement import MAX_BATCH, Placer
from hcrs_streams.engine.replicas import ReplicaPlacer, is_entangled
from hcrs_streams.engine.round import Round
from hcrs_streams.events.codec import Input, Json
from hcrs_streams.events.quantities import HOUR_MS, MICRO, format_time
from hcrs_streams.events.reasons import Rule, Unchanged
from hcrs_streams.policy.hosts import Host

VALID_MS = HOUR_MS
MAX_OPEN = 1000
# An approved purchase may cost this many times what was recommended.
PRICE_LEEWAY = 1.1


def open_subjects(round_: Round, action: str) -> set[str]:
    return {each["subject"] for each in round_.state.recommendations.values() if each["action"] == action}


def recommend(round_: Round, action: str, subject: str, message: str, saving: int, **more: object) -> None:
    """`subject` says what to do it to, and `saving` is in micro-dollars an hour."""
    state = round_.state
    if len(state.recommendations) < MAX_OPEN and subject not in open_subjects(round_, action):
        fields = {"id": f"r-{state.world.cell}-{state.seq + 1}", "action": action, "subject": subject}
        worth = {"saving_per_hour": saving / MICRO, "expires": format_time(round_.now_ms + VALID_MS)}
        round_.decide("recommendation", {**fields, "message": message, **worth, **more})


class _Purchase(NamedTuple):
    """For how many workloads; the instances; and in micro-dollars an hour, their cost and that of one each."""

    count: int  # type: ignore[assignment]
    instances: list[Host]
    cost: int
    alone: int


def _plan_purchase(round_: Round, asker: Asker, line: str, most: int) -> _Purchase | None:
    state, solver, head = round_.state, asker.solver, round_.state.queue.head(line)
    count, _ = Allowances(state).take(head.spec, min(most, len(state.queue[line])))
    solver.holds, instances = as_claims(holds_of(state)), list[Host]()
    while count:
        with asker.approving(line, count):
            if is_entangled(state.world, head):
                targets, placed, _, surveys = ReplicaPlacer(asker, round_, line, owned_only=False).preview(
                    count
                )
            else:
                jobs, surveys = solver.solve(asker.pose([line], [count])[1], 0, in_order=False)
                targets, placed = solver.targets(jobs), int((jobs["site"] >= 0).sum())
        instances = [host for t in targets if t.offer and (host := asker.gate.plan_instance(round_, t))]
        # A budget that does not pay for all may pay for some.
        if instances or head.spec.tenant not in state.world.accounts:
            break
        count //= 2
    if not instances:
        return None
    alone = round(min(float(surveys["alone"][0]), 1e9) * MICRO) * placed if surveys["choices"][0] < 0 else 0
    return _Purchase(placed, instances, sum(host.price for host in instances), alone)


def recommend_purchases(round_: Round, asker: Asker) -> None:
    """One for each line that only renting can serve. Its saving is against an instance for each workload."""
    queue = round_.state.queue
    if Rule.APPROVAL not in queue.pending_by_reason or len(round_.state.recommendations) >= MAX_OPEN:
        return
    told = open_subjects(round_, "purchases")
    lines = [line for line in queue if line not in told and queue.head(line).reason == Rule.APPROVAL]
    for line in sorted(lines, key=lambda line: queue.head(line).serial):
        if purchase := _plan_purchase(round_, asker, line, MAX_BATCH):
            head, (count, instances, cost, alone) = queue.head(line), purchase
            region, _, instance_type, *_ = instances[0].offer_key
            others = f" and {count - 1} like it" * (count > 1)
            message = f"rent {len(instances)}, such as {instance_type} in {region}, for {head.name}{others}"
            more = {"tenant": head.spec.tenant, "count": count, "cost_per_hour": cost / MICRO}
            recommend(round_, "purchases", line, message, max(0, alone - cost), **more)


def _purchase(round_: Round, placer: Placer, advice: Json) -> None:
    """It is for no more workloads than were named, and at little more than the cost that was named."""
    line, count = advice["subject"], advice["count"]
    now = _plan_purchase(round_, placer.asker, line, count) if line in round_.state.queue else None
    if now and now.cost <= PRICE_LEEWAY * advice["cost_per_hour"] * MICRO:
        round_.arrived.append(round_.state.queue.head(line))
        with placer.asker.approving(line, count):
            placer.place(round_)


def approve(
    round_: Round, given: Input, placer: Placer, actions: Mapping[str, Callable[[Round, str], None]]
) -> None:
    """The action is worked out again for the present, and refused if it no longer holds."""
    state, order = round_.state, given.event
    if not (advice := state.recommendations.get(order.id)):
        round_.ignore(given)
        _refuse(round_, given, Unchanged.UNKNOWN_RECOMMENDATION, "it is unknown, expired or carried out")
        return
    placer.place(round_)
    round_.accept(given)
    start, seq = len(round_.records), state.seq
    if advice["action"] == "purchases":
        _purchase(round_, placer, advice)
    else:
        actions[advice["action"]](round_, advice["subject"])
    if state.seq == seq:
        _refuse(round_, given, Unchanged.OUTDATED, "things have changed, and it no longer applies")
    decisions: list[Json] = [r for r in round_.records[start:] if isinstance(r, dict) and "seq" in r]
    for decision in decisions:
        decision["recommendation"] = order.id
        if order.request_id:
            decision.setdefault("request_id", order.request_id)


def _refuse(round_: Round, given: Input, reason: Unchanged, message: str) -> None:
    fields = {"recommendation": given.key, "reason": str(reason), "message": message}
    round_.decide("refusal", fields, given.event.request_id)
