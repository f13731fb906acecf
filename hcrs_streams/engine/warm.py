"""Warm capacity: idle instances are kept, and more are rented, for the work that is expected next."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hcrs_streams.engine import host_index as columns
from hcrs_streams.engine.asking import Allowances, Asker
from hcrs_streams.engine.host_index import HostIndex
from hcrs_streams.engine.round import Round
from hcrs_streams.engine.state import State
from hcrs_streams.policy.accounts import Account
from hcrs_streams.policy.hosts import Host, lease_end
from hcrs_streams.solver.layout import Array
from hcrs_streams.solver.search import search

# An instance is no warm room for a class if it costs over this many times what the class usually rents for.
DEAR = 2


class Room(NamedTuple):
    """A class's free slots: on nodes and on instances in use, and on each idle instance. `dear` hosts have none."""

    in_use: int
    idle: dict[Host, int]
    dear: list[Host]


def _most_rent(state: State, key: str, slots: Array | int) -> Array:
    price, copies = state.warmth.rent(key)
    return np.asarray(DEAR * price * np.maximum(1, slots / copies))


def room_for(state: State, index: HostIndex, key: str, wanted: int) -> Room:
    spec = state.warm_classes[key]
    found = index.suitable(spec)
    found = found[~index.is_foreign(spec, found)]
    table = index.table[:, found]
    parts = [free // need for free, need in zip(table[columns.FREE], spec.need, strict=True) if need]
    for name in spec.named.keys() - state.world.site_resources:
        parts.append(np.array([index.hosts[column].named_free(name) for column in found]) // spec.named[name])
    slots = np.min(parts, axis=0).clip(0)
    # Its price is no matter if it is owned, or if other work will keep it for longer than this would.
    is_paid = (table[columns.OWNED] > 0) | (table[columns.LAST_END] >= lease_end(spec, state.now_ms))
    is_dear = ~is_paid & (table[columns.PRICE] > _most_rent(state, key, np.minimum(slots, wanted)))
    is_idle = (table[columns.WORKLOADS] + table[columns.OWNED]) == 0
    idle, hosts = is_idle & ~is_dear & (slots > 0), index.hosts
    return Room(
        int(slots[~is_idle & ~is_dear].sum()),
        {hosts[column]: int(count) for column, count in zip(found[idle], slots[idle], strict=True)},
        [hosts[column] for column in found[is_dear & (slots > 0)]],
    )


def _affordable(state: State, key: str, wanted: int, accounts: dict[str, Account]) -> int:
    """How many of the class its tenant's budget would pay for at the usual rent. `accounts` are copies to charge."""
    spec, (price, copies) = state.warm_classes[key], state.warmth.rent(key)
    if not (price and (budget := state.world.tenant(spec.tenant).budget)):
        return wanted
    account = accounts.setdefault(spec.tenant, replace(state.world.accounts[spec.tenant]))
    span = state.now_ms, lease_end(spec, state.now_ms)
    if (most := account.ceiling(budget, [(1, *span)])) is not None:
        wanted = min(wanted, most * copies // price)
    account.charge(wanted * price // copies, *span)
    return wanted


def keep_warm(round_: Round, asker: Asker, index: HostIndex) -> set[Host]:
    """Rent what is missing of the room that is wanted. Returns the idle instances that hold the rest."""
    state, kept, allowances = round_.state, set[Host](), Allowances(round_.state)
    accounts: dict[str, Account] = {}
    for key, count in state.wanted_warm().slots.items():
        wanted, _ = allowances.take(state.warm_classes[key], _affordable(state, key, count, accounts))
        room = room_for(state, index, key, wanted)
        missing = wanted - room.in_use
        for host in sorted(room.idle, key=lambda host: host.serial):
            if missing > 0:
                kept.add(host)
                missing -= room.idle[host]
        if missing > 0 and "purchases" not in state.world.policy.advisory:
            kept.update(_rent(round_, asker, key, missing))
    return kept


def _rent(round_: Round, asker: Asker, key: str, count: int) -> list[Host]:
    state, solver, rented = round_.state, asker.solver, []
    problem = solver.pose(state.now_ms, state.outlook, [state.warm_classes[key]], [count])
    problem.run["most_work"] = 0
    with solver.renting_only(problem):
        targets = solver.targets(search(problem).jobs)
    for target in targets:
        planned = asker.gate.plan_instance(round_, target)
        if planned and planned.price <= _most_rent(state, key, len(target.work)):
            rented.append(asker.gate.provision(round_, planned))
    return rented
