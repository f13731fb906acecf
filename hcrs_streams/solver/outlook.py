"""What recent arrivals say about the next ones: shadow prices, and which sizes go to which machines.

The result is recorded in the ledger, so later decisions do not depend on solving it again.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from hcrs_streams.events.codec import Json, Spec
from hcrs_streams.events.models import CPU, DIMENSIONS, GPU
from hcrs_streams.events.quantities import HOUR_MS, MICRO, MILLI
from hcrs_streams.forecast.history import History
from hcrs_streams.policy.hosts import OWNED, PURCHASE, Family
from hcrs_streams.solver import tuning
from hcrs_streams.solver.layout import SHORTLIST, Array, Problem
from hcrs_streams.solver.search import search
from hcrs_streams.solver.shadow import Pools, share_out
from hcrs_streams.solver.solver import Solver

MAX_CLASSES = 400
MAX_POOLS = 100
MAX_FAMILIES = 100
REFRESH_ARRIVALS = 128
REFRESH_MS = 300_000
_DIMS = len(DIMENSIONS)


class Load(NamedTuple):
    """Classes of recent work: how many of each would run at once if they kept coming, and for how long."""

    specs: list[Spec]
    running: Array
    hours: Array
    is_stream: bool


def is_due(outlook: Json, history: History, now_ms: int) -> bool:
    """Often while there is little history, and then at a steady pace."""
    known = outlook.get("arrivals", 0)
    news = history.arrivals - known
    return bool(
        news >= max(known, 8)
        or (news >= REFRESH_ARRIVALS and now_ms >= outlook.get("time_ms", 0) + REFRESH_MS)
    )


def survey_demand(solver: Solver, now_ms: int, former: Json) -> Json:
    load = _load(solver, now_ms, former)
    problem = solver.pose(now_ms, former, load.specs, [1] * len(load.specs))
    problem.run["reuse"], problem.run["hosts"] = 0, 0
    surveys = search(problem, placing=False).surveys
    can_rent, ideal = surveys["choices"] < 0, surveys["ideal"]
    dearer = tuning.RENTING_ALONE * (np.where(can_rent, surveys["alone"], 0) - ideal)
    names, pools = _pools(solver, problem)
    rents, placed, suits = share_out(problem, pools, load.running, np.where(can_rent, ideal + dearer, np.inf))
    movable = _movable(solver)
    shadows = zip(names, (tuning.SHADOW + (1 - tuning.SHADOW) * movable) * rents, strict=True)
    record: Json = {
        "type": "outlook",
        "time_ms": now_ms,
        "arrivals": solver.history.arrivals,
        "shadows": [[*name, _rounded(row)] for name, row in shadows if row.any()],
    }
    if not load.is_stream:
        return record
    cores, gpus = problem.classes["need"][:, [CPU, GPU]].T / MILLI
    held = load.running * cores
    turnover_hours = held.sum() / (held / load.hours).sum() * (1 - movable) ** 2
    record |= {"movable": round(movable, 2)} if movable else {}
    record["load"], record["turnover_hours"] = _rounded([held.sum(), turnover_hours])
    # For each class and family: how many workloads would go there, and what one is worth there.
    going = _rented(problem, surveys, load.running - placed.sum(axis=1))
    np.add.at(going.T, pools.family, placed.T)
    could = np.zeros_like(going)
    np.maximum.at(could.T, pools.family, (suits * load.running[:, None]).T)
    if can_rent.any():
        going = np.maximum(going, tuning.OVERFLOW * could) * cores[:, None]
        worth = ideal[:, None] - problem.terms["rate"][problem.classes["profile"]]
    else:
        going, record["slivers"] = np.maximum(going, could) * cores.mean(), tuning.SLIVERS
        worth = np.broadcast_to((gpus + tuning.CORE_IN_GPUS * cores)[:, None], going.shape)
    return record | _demand(solver, problem, going * (worth > 0), worth)


def _movable(solver: Solver) -> float:
    """The share of recent work that can move. Free room need not wait for arrivals if that can fill it."""
    recent, may_move = solver.history.recent, bool(solver.world.policy.rebalance.max_moving)
    return may_move * sum(spec.terms.movable for spec, _ in recent) / (len(recent) + 1)


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


def _load(solver: Solver, now_ms: int, former: Json) -> Load:
    recent = solver.history.recent
    counts = Counter([spec.key for spec, _ in recent])
    specs = list({spec.key: spec for spec, _ in recent}.values())
    span_hours = max(1, now_ms - recent[0][1]) / HOUR_MS
    instants = len({at_ms for _, at_ms in recent})
    classes = solver.pose(now_ms, former, specs, [0] * len(specs)).classes
    hours = np.minimum(classes["hours"], tuning.LONGEST_HOURS)
    arrivals = np.array(list(counts.values()))
    # A burst is taken to be all there is; only a stream is expected to go on.
    running = arrivals * np.minimum(hours / span_hours, min(tuning.GROWTH, 1 + (instants - 1) / 16))
    # Classes that differ only in how long they run, or in tenants that may share, count as one.
    alike: dict[tuple[object, ...], int] = {}
    keys = zip(
        classes["profile"].tolist(), classes["group"].tolist(), (spec.need for spec in specs), strict=True
    )
    first = np.array([alike.setdefault(key, n) for n, key in enumerate(keys)])
    starts, running = (np.bincount(first, amount, len(specs)) for amount in (running / hours, running))
    weight = running * (classes["need"][:, CPU] + 8 * classes["need"][:, GPU])
    kept = np.argsort(-weight, kind="stable")[: min(MAX_CLASSES, len(alike))]
    scaled = running[kept] * weight.sum() / weight[kept].sum()
    return Load([specs[n] for n in kept], scaled, running[kept] / starts[kept], instants >= 8)


def _pools(solver: Solver, problem: Problem) -> tuple[list[tuple[Family, Any]], Pools]:
    """Machines that can run out, by family and size."""
    world, tables = solver.world, solver.tables
    counts: Counter[tuple[Family, Any]] = Counter()
    costs: Counter[tuple[Family, Any]] = Counter()
    for host in world.hosts.values():
        if host.family[PURCHASE] == OWNED and host.state == "ready":
            counts[host.family, host.capacity] += 1
            costs[host.family, host.capacity] += host.price
    for row, (family, capacity) in tables.limited.items():
        limit = world.offers[tables.offer_keys[row]].event.limit
        counts[family, capacity] += limit
        costs[family, capacity] += round(limit * problem.supply["price"][len(tables.kinds) + row] * MICRO)
    names = sorted(counts, key=lambda pool: (-counts[pool] * pool[1][0], pool))[:MAX_POOLS]
    return names, Pools(
        family=np.array([tables.masks.families[family] for family, _ in names], int),
        capacity=tables.masks.vectors((capacity, {}) for _, capacity in names)[:, :_DIMS],
        count=np.array([counts[name] for name in names], float),
        price=np.array([costs[name] / counts[name] / MICRO for name in names]),
    )


def _rented(problem: Problem, surveys: Array, running: Array) -> Array:
    """For each class and family: how many workloads would be content to rent there."""
    going = np.zeros((len(surveys), len(problem.families)))
    if len(problem.supply):
        rows, supply = surveys["shortlist"], problem.supply
        family = supply["family"][rows]
        cost = supply["price"][rows] + problem.terms["rate"][problem.classes["profile"][:, None], family]
        cost[(np.arange(SHORTLIST) >= surveys["listed"][:, None]) | (supply["pool"][:, 0][rows] >= 0)] = (
            np.inf
        )
        classes, places = np.nonzero(
            np.isfinite(cost) & (cost <= cost.min(axis=1, keepdims=True) * (1 + tuning.NEAR))
        )
        going[classes, family[classes, places]] = np.maximum(0, running[classes])
    return going


def _demand(solver: Solver, problem: Problem, going: Array, worth: Array) -> Json:
    """For each isolated tenant, or all the others, and each family: the load and the worth of each size."""
    classes, masks = problem.classes, solver.tables.masks
    columns = [classes["share"], classes["devices"], classes["need"][:, 0], classes["need"][:, 1]]
    sizes, size_of = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
    tenants, families = ["", *masks.sharing.groups], list(masks.families)
    rows = []
    for group in np.unique(classes["group"]).tolist():
        members = classes["group"] == group
        loads, worths = np.zeros((2, len(sizes), len(families)))
        np.add.at(loads, size_of[members], going[members])
        np.add.at(worths, size_of[members], (going * worth)[members])
        for f in np.flatnonzero(loads.any(axis=0)).tolist():
            kept = np.sort(np.argsort(-loads[:, f], kind="stable")[: tuning.SIZES_KEPT])
            kept = kept[loads[kept, f] > 0]
            mix = zip(
                kept.tolist(),
                _rounded(loads[kept, f]),
                _rounded(worths[kept, f] / loads[kept, f]),
                strict=True,
            )
            rows.append((-loads[:, f].sum(), [tenants[group], families[f], list(mix)]))
    return {
        "sizes": sizes[:, [2, 3, 0, 1]].astype(int).tolist(),
        "demand": [row for _, row in sorted(rows)[:MAX_FAMILIES]],
    }
