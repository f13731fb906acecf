"""A move is made before it is broken: when the old allocation may go, and when the new one is given up."""

from hcrs_streams.engine.round import Round
from hcrs_streams.engine.state import State
from hcrs_streams.events.reasons import Released
from hcrs_streams.policy.hosts import NEVER_MS, Workload
from hcrs_streams.policy.world import World

HANDOVER_MS = 60_000
# How long an instance is taken to boot, where launches are real and the policy does not say.
BOOT_MS = 120_000


def overlap_ms(world: World) -> int:
    """How long both copies are expected to be paid for."""
    policy = world.policy
    boot_ms = policy.warm.boot_time if policy.warm else BOOT_MS * world.hears_instances
    return max(HANDOVER_MS, boot_ms) + policy.rebalance.warm_up


def _has_arrived(state: State, old: Workload) -> bool:
    """Whoever reported the old allocation's start, or reports instances, has done so for the new one."""
    new = old.twin
    assert new and new.host
    is_up = new.host.is_up or new.host.rented_ms is None or not state.world.hears_instances
    return bool(new.started_ms or (is_up and not old.started_ms))


def _lease_end_ms(old: Workload) -> int:
    """A renewal is of the new allocation alone, and may also shorten the lease."""
    assert old.twin
    return min(old.expires_ms or NEVER_MS, old.twin.expires_ms or NEVER_MS)


def handover_end_ms(state: State, old: Workload) -> int:
    new, rules = old.twin, state.world.policy.rebalance
    assert new
    if _has_arrived(state, old):
        end_ms = max(new.moved_ms + HANDOVER_MS, new.started_ms) + rules.warm_up
    else:
        end_ms = new.moved_ms + rules.start_timeout
    return min(end_ms, _lease_end_ms(old))


def is_handed_over(state: State, old: Workload) -> bool:
    is_due = handover_end_ms(state, old) <= state.now_ms
    return is_due and (_has_arrived(state, old) or _lease_end_ms(old) <= state.now_ms)


def end_handovers(round_: Round) -> None:
    state = round_.state
    due = [old for old in state.leaving.values() if handover_end_ms(state, old) <= round_.now_ms]
    for old in sorted(due, key=lambda old: old.serial):
        assert old.twin
        if is_handed_over(state, old):
            round_.release(old, Released.MOVED)
        else:
            round_.release(old.twin, Released.ABANDONED)
