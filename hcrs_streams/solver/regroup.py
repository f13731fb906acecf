"""Anneals a `Board`, starting from the places that the work has now."""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from hcrs_streams.events.models import GPU
from hcrs_streams.solver import sites as s
from hcrs_streams.solver.board import APPRAISAL, BARRED, BIN, FAVOURITES, Board, fits, price, shift, take
from hcrs_streams.solver.greedy import random
from hcrs_streams.solver.jit import Row, entry_point, kernel, source_digest
from hcrs_streams.solver.layout import COMMITMENT, LICENCE, Array, Problem

# The most workloads that a step weighs for one filling.
POOL = 48
# No bin, or no mover. As a plain number, it would have each kernel compiled a second time.
NONE = cast(int, np.int64(-1))


class Log(NamedTuple):
    """What a step has done: each mover with the bin that it left, and each bin as it was. Then scratch space."""

    shifts: Array
    touched: Array
    former: Array
    pool: Array
    gains: Array


@kernel
def _below(tally: Row, count: int) -> int:
    return int(random(tally) * count)


@kernel
def _touch(tally: Row, bins: Array, touched: Array, former: Array, b: int) -> None:
    if b >= 0 and bins[b].touched != tally.step:
        touched[tally.touched], former[tally.touched] = b, bins[b]
        tally.touched, bins[b].touched = tally.touched + 1, tally.step


@kernel
def _move(board: Board, log: Log, j: int, to: int) -> None:
    tally, source = board.tally[0], board.movers[j].bin
    _touch(tally, board.bins, log.touched, log.former, source)
    _touch(tally, board.bins, log.touched, log.former, to)
    log.shifts[tally.shifts, 0], log.shifts[tally.shifts, 1] = j, source
    tally.shifts += 1
    shift(board.movers, board.bins, j, to)


@kernel
def _reprice(board: Board, log: Log) -> None:
    for n in range(board.tally[0].touched):
        price(board, log.touched[n])


@kernel
def _undo(board: Board, log: Log) -> None:
    tally = board.tally[0]
    for n in range(tally.shifts - 1, -1, -1):
        shift(board.movers, board.bins, log.shifts[n, 0], log.shifts[n, 1])
    for n in range(tally.touched):
        take(board, board.bins[log.touched[n]], -1)
        take(board, log.former[n], +1)
        board.bins[log.touched[n]] = log.former[n]


@kernel
def _new_bin(board: Board, log: Log, family: int) -> int:
    tally, b = board.tally[0], len(board.homes)
    while b < tally.top and board.bins[b].count:
        b += 1
    tally.top = max(tally.top, b + 1)
    _touch(tally, board.bins, log.touched, log.former, b)
    board.bins[b].family = family
    return b


@kernel
def _admits(sides: Array, mover: Row, lot: Row) -> bool:
    return bool(sides[mover.kind, lot.family].rate < BARRED and lot.group in (-1, mover.group))


@kernel
def _has_slack(mover: Row, lot: Row) -> bool:
    need, slack = mover.need, lot.slack
    is_held = (need[0] <= slack[0]) & (need[1] <= slack[1]) & (need[2] <= slack[2]) & (need[3] <= slack[3])
    return bool(is_held & ((lot.group < 0) | (lot.group == mover.group)))


@kernel
def _side_rate(sides: Array, mover: Row, b: int, lot: Row) -> float:
    is_home = mover.home == b and lot.offer < 0
    return float(mover.stay if is_home else sides[mover.kind, lot.family].rate + mover.toll)


@kernel
def _any_of(board: Board, b: int) -> int:
    j = board.bins[b].head
    for _ in range(_below(board.tally[0], board.bins[b].count)):
        j = board.movers[j].next
    return int(j)


@kernel
def _lift(board: Board, log: Log, b: int, chance: float, but: int) -> None:
    j = board.bins[b].head
    while j >= 0 and board.tally[0].shifts < board.tally[0].most_lifted:
        following = board.movers[j].next
        if j != but and random(board.tally[0]) < chance:
            _move(board, log, j, NONE)
        j = following


@kernel
def _pour(board: Board, log: Log, source: int, to: int) -> None:
    """What may not go there is left without a bin."""
    j = board.bins[source].head
    while j >= 0 and board.tally[0].shifts < board.tally[0].most_lifted:
        mover = board.movers[j]
        following, is_barred = mover.next, board.sides[mover.kind, board.bins[to].family].rate >= BARRED
        _move(board, log, j, NONE if is_barred else to)
        j = following


@kernel
def _settle(board: Board, log: Log, j: int) -> None:
    """Put a mover that has no bin into the cheapest hole, a tight one if possible, or on a machine of its own."""
    tally, mover = board.tally[0], board.movers[j]
    best, least = NONE, mover.alone + mover.toll
    for b in range(tally.top):
        lot = board.bins[b]
        if _has_slack(mover, lot):
            cost = _side_rate(board.sides, mover, b, lot) + (0.0 if lot.count else board.homes[b].rate)
            left = lot.slack[GPU] / mover.need[GPU] if mover.devices else lot.slack[0] / mover.need[0]
            cost += 0.02 * mover.worth * (random(tally) - 1 / (left + (not mover.devices) * lot.slack[GPU]))
            if cost < least:
                best, least = b, cost
    tally.work += tally.top // 4
    if best < 0:
        best = _new_bin(board, log, max(0, mover.favourites[0]))
    _move(board, log, j, best)
    price(board, best)


@kernel
def _candidates(board: Board, log: Log, b: int, poaching: float) -> int:
    """Pool the movers that would gain in a bin's slack. Room on a kept host is worth `poaching` of its work."""
    tally, movers, lot = board.tally[0], board.movers, board.bins[b]
    found = 0
    for j in range(len(movers)):
        mover = movers[j]
        if mover.bin == b or not _has_slack(mover, lot):
            continue
        side, value = _side_rate(board.sides, mover, b, lot), mover.alone + mover.toll
        if side >= BARRED:
            continue
        if mover.bin >= 0:
            source = board.bins[mover.bin]
            value = source.cost * mover.worth / source.worth
            if mover.bin < len(board.homes) and source.offer < 0 and board.homes[mover.bin].is_kept:
                value = _side_rate(board.sides, mover, mover.bin, source) + poaching * mover.worth
            elif source.count > 1:
                value *= 0.5 + 0.6 * random(tally)
        if value > side:
            at = found if found < POOL else _below(tally, found + 1)
            if at < POOL:
                log.pool[at], log.gains[at] = j, (value - side) * (1 + 0.2 * random(tally))
            found += 1
    tally.work += len(movers) // 3 + found
    return min(found, POOL)


@kernel
def _fill(board: Board, log: Log, b: int, poaching: float) -> None:
    """Bring in what gains most for its share of the slack, with the resources weighed anew each time."""
    tally, movers, lot = board.tally[0], board.movers, board.bins[b]
    pooled, weights, bulk = _candidates(board, log, b, poaching), tally.weights, random(tally) ** 3
    for d in range(4):
        weights[d] = 0.05 + random(tally) ** 2
    while tally.shifts < 2 * tally.most_lifted:
        best, best_score, kept = NONE, 0.0, 0
        tally.work += pooled
        for n in range(pooled):
            mover = movers[log.pool[n]]
            if mover.bin != b and _has_slack(mover, lot):
                size = bulk + 1e-9
                for d in range(4):
                    size += weights[d] * mover.need[d] / (lot.slack[d] + 1e-9)
                if log.gains[n] > best_score * size:
                    best, best_score = log.pool[n], log.gains[n] / size
                log.pool[kept], log.gains[kept] = log.pool[n], log.gains[n]
                kept += 1
        if best < 0:
            return
        pooled = kept
        _move(board, log, best, b)
        for d in range(4):
            lot.slack[d] -= movers[best].need[d]
        if movers[best].devices and lot.offer < 0:
            price(board, b)


@kernel
def _start_machine(board: Board, log: Log, j: int) -> None:
    """Take the mover, or its whole bin, to a new machine, and fill that or a larger one."""
    tally, mover = board.tally[0], board.movers[j]
    family = mover.favourites[_below(tally, FAVOURITES)]
    if family < 0 or random(tally) < 0.25:
        family = board.bins[board.movers[_below(tally, len(board.movers))].bin].family
        if board.sides[mover.kind, family].rate >= BARRED:
            family = board.bins[mover.bin].family
    b = _new_bin(board, log, family)
    if random(tally) < 0.5:
        _pour(board, log, mover.bin, b)
    else:
        _move(board, log, j, b)
    price(board, b)
    lot, start, load = board.bins[b], board.shelves[family], tally.load[0]
    if lot.offer >= 0 and random(tally) < 0.8:
        for _ in range(3):
            offer = board.offers[start + _below(tally, board.shelves[family + 1] - start)]
            if offer.rate <= 8 * board.offers[lot.offer].rate and fits(load, offer.room, tally.dims):
                for d in range(4):
                    lot.slack[d] = offer.room[d] - load[d]
                break
        _fill(board, log, b, 0.0)


@kernel
def _partner(board: Board, j: int) -> int:
    """Some other bin that the mover may join."""
    tally, mover = board.tally[0], board.movers[j]
    if mover.bin != mover.home and board.bins[mover.home].group in (-1, mover.group) and random(tally) < 0.2:
        return int(mover.home)
    for _ in range(16):
        b = _below(tally, tally.top)
        lot = board.bins[b]
        tally.work += 1
        if b != mover.bin and (lot.count or b < len(board.homes)) and _admits(board.sides, mover, lot):
            return b
    return NONE


@kernel
def _join(board: Board, log: Log, j: int, b: int) -> None:
    """The mover goes there with its whole bin, in exchange for another, or alone."""
    tally, source = board.tally[0], board.movers[j].bin
    if random(tally) < 0.3:
        _pour(board, log, source, b)
        return
    if board.bins[b].count and random(tally) < 0.6:
        other = _any_of(board, b)
        may_swap = _admits(board.sides, board.movers[other], board.bins[source])
        _move(board, log, other, source if may_swap else NONE)
    _move(board, log, j, b)


@kernel
def _refill(board: Board, log: Log, j: int, b: int) -> None:
    """Empty a part of the bin and fill it again, perhaps around the mover."""
    tally, lot = board.tally[0], board.bins[b]
    _touch(tally, board.bins, log.touched, log.former, b)
    if random(tally) < 0.5:
        _move(board, log, j, b)
    _lift(board, log, b, 2 * random(tally) / (1 + lot.count), j)
    price(board, b)
    while lot.cost >= BARRED and lot.count > 1 and tally.shifts < tally.most_lifted:
        other = _any_of(board, b)
        if other != j:
            _move(board, log, other, NONE)
            price(board, b)
    _fill(board, log, b, max(0.0, 3 * random(tally) - 2))


@kernel
def _step(board: Board, log: Log, j: int) -> None:
    tally, bins, draw = board.tally[0], board.bins, random(board.tally[0])
    if draw < 0.25:
        _start_machine(board, log, j)
    elif draw < 0.35:
        _lift(board, log, board.movers[j].bin, 0.4 + 1.5 * random(tally), NONE)
    else:
        b = _partner(board, j)
        if b >= 0 and draw < 0.6:
            _join(board, log, j, b)
        elif b >= 0:
            _refill(board, log, j, b)
    _reprice(board, log)
    # A kept host that lost work is filled again, and an instance that did may be given up.
    for n in range(min(tally.touched, 6)):
        b = log.touched[n]
        if b < len(board.homes) and bins[b].count < log.former[n].count and random(tally) < 0.5:
            shifts = tally.shifts
            if board.homes[b].is_kept and bins[b].offer < 0:
                _fill(board, log, b, 0.0)
            elif bins[b].count <= 3:
                _lift(board, log, b, 1.0, NONE)
            if tally.shifts > shifts:
                _reprice(board, log)
    for n in range(tally.shifts):
        if board.movers[log.shifts[n, 0]].bin < 0:
            _settle(board, log, log.shifts[n, 0])


@kernel
def _review(board: Board, log: Log, b: int) -> None:
    """Each home is first priced anew and filled, so that the second half of a change never depends on luck."""
    _touch(board.tally[0], board.bins, log.touched, log.former, b)
    price(board, b)
    if board.homes[b].is_kept and board.bins[b].offer < 0 and board.bins[b].slack[0]:
        _fill(board, log, b, 0.0)
        _reprice(board, log)


@kernel
def _appraise(need: Array, sides: Array, offers: Array, shelves: Array, found: Row, scores: Array) -> None:
    found.worth = found.alone = BARRED
    for n in range(FAVOURITES):
        found.favourites[n], scores[n] = -1, math.inf
    for family in range(len(sides)):
        side, ideal = sides[family], math.inf
        for row in range(shelves[family], shelves[family + 1] if side.rate < BARRED else 0):
            offer = offers[row]
            if need[GPU] <= offer.room[GPU] and offer.stock >= 1 and fits(need, offer.room, len(need)):
                inverse = offer.inverse
                share = max(need[0] * inverse[0], need[1] * inverse[1], need[GPU] * inverse[GPU])
                ideal = min(ideal, offer.rate * share + side.rate)
                if offer.rate + side.rate < found.alone and offer.billed <= side.most:
                    found.alone, found.favourites[0] = offer.rate + side.rate, family
        found.worth, at = min(found.worth, ideal), FAVOURITES - 1
        if ideal < scores[at]:
            while at > 1 and ideal < scores[at - 1]:
                found.favourites[at], scores[at] = found.favourites[at - 1], scores[at - 1]
                at -= 1
            found.favourites[at], scores[at] = family, ideal


def _compiled(digest: int) -> tuple[Callable[..., int], ...]:
    def stock(supply, pools, run, offers) -> int:  # type: ignore[no-untyped-def]
        for n in range(len(offers)):
            site, offer = supply[len(supply) - len(offers) + n], offers[n]
            offer.rate, offer.billed = s.rate_with_pools(site, pools, run[0]), site.billed
            offer.full = run[0].cost_weight * (site.price + site.interruption)
            offer.stock = pools[site.pool[0]] if site.pool[0] >= 0 else math.inf
            offer.devices, offer.attached = site.devices, site.attached
            offer.cores, offer.licence = site.draw[LICENCE], site.saving[LICENCE] * site.billed + 0.5
            offer.commitment = site.pool[COMMITMENT]
            for d in range(len(site.room)):
                offer.room[d] = site.room[d]
            for d in range(4):
                offer.inverse[d] = site.inverse[d]
        return digest

    def appraise(needs, sides, offers, shelves, found, scores) -> int:  # type: ignore[no-untyped-def]
        for kind in range(len(needs)):
            _appraise(needs[kind], sides[kind], offers, shelves, found[kind], scores)
        return digest

    def anneal(  # type: ignore[no-untyped-def]
        movers,
        homes,
        bins,
        offers,
        shelves,
        stores,
        sides,
        closed,
        demand,
        mix,
        tallies,
        shifts,
        touched,
        former,
        pool,
        gains,
    ) -> int:
        board = Board(movers, homes, bins, offers, shelves, stores, sides, closed, demand, mix, tallies)
        tally, log = tallies[0], Log(shifts, touched, former, pool, gains)
        for j in range(len(movers) - 1, -1, -1):
            shift(movers, bins, j, movers[j].home)
        for b in range(len(homes)):
            price(board, b)
            bins[b].was = bins[b].cost
        for store in stores:
            store.was = store.left
        while tally.work < tally.budget or tally.step < len(homes):
            tally.step, tally.shifts, tally.touched, tally.work = tally.step + 1, 0, 0, tally.work + 8
            j, total, moved = _below(tally, len(movers)), tally.total, tally.moved
            if tally.step <= len(homes):
                _review(board, log, tally.step - 1)
            else:
                _step(board, log, j)
            # An even draw in place of the usual logarithm keeps the result the same on every processor.
            heat = tally.heat * movers[j].worth * max(0.0, 1 - 1.2 * tally.work / tally.budget)
            if tally.total > total + heat * random(tally) - 1e-7 or tally.moved > tally.most_moved:
                _undo(board, log)
                tally.total, tally.moved = total, moved
        return digest

    return entry_point(stock), entry_point(appraise), entry_point(anneal)


_stock, _appraise_all, _anneal = _compiled(source_digest("board.py"))


def stock(problem: Problem, offers: Array) -> None:
    """Fill in `offers` from the last rows of the supply."""
    _stock(problem.supply, problem.pools, problem.run, offers)


def appraise(needs: Array, sides: Array, offers: Array, shelves: Array) -> Array:
    found = np.zeros(len(needs), APPRAISAL)
    _appraise_all(needs, sides, offers, shelves, found, np.empty(FAVOURITES))
    return found


def anneal(board: Board) -> None:
    """Afterwards each mover has its `bin`, and each bin its `offer` and `cost`."""
    most = 4 * int(board.tally["most_lifted"][0]) + 8
    lists = np.empty((most, 2), np.int64), np.empty(2 * most, np.int64), np.empty(2 * most, BIN)
    _anneal(*board, *lists, np.empty(POOL, np.int64), np.empty(POOL))
