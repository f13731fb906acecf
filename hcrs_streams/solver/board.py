"""Running work that may move, the machines that it could be on, and what an arrangement costs an hour.

A bin is movable work that is to run together. It stays on its host if that is cheapest, and otherwise takes
the cheapest machine of its family that holds it, so an instance grows and shrinks with its work.

A move is made before it is broken, so room that others leave is free only after their handover. Work may
count on such room only on a host that comes before its own. That way no two moves wait for each other.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hcrs_streams.events.models import GPU, MAX_GPUS
from hcrs_streams.solver.catalog import LICENCE_POOL
from hcrs_streams.solver.jit import Row, kernel
from hcrs_streams.solver.layout import WORDS, Array, aligned

# The hourly cost of what is not allowed. It is finite, so that it can be taken off a total again.
BARRED = 1e6
# A host as it will be without its movable work, and as it is.
LATER, NOW = range(2)
# In how many families a workload may start a machine of its own accord.
FAVOURITES = 6
# Free room loses half its worth where only this many cores of recent work would go.
THIN_DEMAND = 50

# What a kind of work would cost at least: with a perfect share of a machine, and with one to itself.
# The first of its favourites is the family of the latter.
APPRAISAL = aligned(("worth", "f8"), ("alone", "f8"), ("favourites", "i8", FAVOURITES))

# What a kind of work meets in a family: its cost beside the machine, and the most that a machine may bill.
SIDE = aligned(("rate", "f8"), ("most", "f8"))

# What is left of the licensed cores and then of each commitment, which may be overdrawn; and what was.
STORE = aligned(("left", "f8"), ("was", "f8"))

BIN = aligned(
    *[(name, "i8") for name in ("head", "count", "family", "group", "moved", "touched")],
    # What its machine takes: licensed cores, and micro-dollars an hour of a commitment.
    *[(name, "i8") for name in ("cores", "draw", "commitment")],
    ("offer", "i8"),  # The machine to start for it, or -1 if it is on its host or empty.
    ("cost", "f8"),  # As if no commitment paid for it.
    ("was", "f8"),  # Its cost if nothing moved.
    ("worth", "f8"),
    ("slack", "f8", 4),  # Its GPU part is the most that one more workload could have.
)


@cache
def mover_dtype(width: int) -> np.dtype[Any]:
    """`stay` is its cost at home, the machine aside, and `toll` what it adds to that anywhere else."""
    return aligned(
        *[(name, "i8") for name in ("bin", "next", "kind", "home", "group", "share", "devices")],
        *[(name, "f8") for name in ("stay", "toll", "worth", "alone", "volume")],
        ("need", "f8", width),
        ("gpus", "i8"),
        ("bit", "i8"),
        ("clash", "i8", WORDS),
        ("favourites", "i8", FAVOURITES),
    )


@cache
def home_dtype(width: int) -> np.dtype[Any]:
    return aligned(
        ("rate", "f8"),  # What it costs with movable work on it, beyond what it costs without.
        ("rent", "f8"),  # What all its room is worth.
        ("draw", "i8"),  # The part of its bill that `rate` counts, if a commitment may pay for that.
        ("commitment", "i8"),
        ("devices", "i8"),
        ("attached", "?"),
        ("is_kept", "?"),  # It is owned, or has work that stays.
        ("group", "i8", 2),
        ("inverse", "f8", 4),
        ("room", "f8", (2, width)),
        ("present", "i8", WORDS),
        ("gpu_free", "i2", (2, MAX_GPUS)),
    )


@cache
def offer_dtype(width: int) -> np.dtype[Any]:
    """`rate` counts on the stores as they were before the search, and `full` on none."""
    return aligned(
        *[(name, "f8") for name in ("rate", "full", "stock")],
        *[(name, "i8") for name in ("billed", "devices", "cores", "licence", "commitment")],
        ("attached", "?"),
        ("room", "f8", width),
        ("inverse", "f8", 4),
    )


@cache
def tally_dtype(width: int) -> np.dtype[Any]:
    """The search's settings and counters, and its scratch space."""
    return aligned(
        *[(name, "i8") for name in ("dims", "most_moved", "most_lifted", "budget", "random")],
        ("at_once", "?"),  # No work waits for room.
        ("has_sharing", "?"),
        ("micro", "f8"),  # What a micro-dollar an hour counts.
        ("prepaid", "f8"),  # What it saves if a commitment pays for one.
        *[(name, "f8") for name in ("hole_uses", "hole_part", "heat", "total")],
        *[(name, "i8") for name in ("top", "work", "step", "shifts", "touched", "moved")],
        ("load", "f8", (2, width)),
        ("weights", "f8", 4),
        ("nobody", "i8", WORDS),
        ("gpu_free", "i2", MAX_GPUS),
    )


class Board(NamedTuple):
    """Movers are sorted by their GPUs, most first, and so is each bin. The first bins are those of `homes`."""

    movers: Array
    homes: Array
    bins: Array
    offers: Array
    # Each family's first row of `offers`, and then their count.
    shelves: Array
    stores: Array
    # By kind of work and family; and by kind of work and home, whether it may not go there.
    sides: Array
    closed: Array
    # As in `Problem`.
    demand: Array
    mix: Array
    tally: Array


@kernel
def fits(load: Array, room: Array, dims: int) -> bool:
    is_within = True
    for d in range(dims):
        is_within &= load[d] <= room[d]
    return is_within


@kernel
def _take_devices(mover: Row, free: Array, devices: int) -> bool:
    """The fullest that hold it."""
    for _ in range(mover.devices):
        best = -1
        for device in range(devices):
            if free[device] >= mover.share and (best < 0 or free[device] < free[best]):
                best = device
        if best < 0:
            return False
        free[best] -= mover.share
    return True


@kernel
def _widest(free: Array, devices: int) -> float:
    whole = part = 0
    for device in range(devices):
        whole, part = whole + 1000 * (free[device] == 1000), max(part, free[device])
    return float(max(whole, part))


@kernel
def _packs(movers: Array, head: int, b: int, home: Row, when: int, before: int, free: Array) -> bool:
    """Whether the home's GPUs hold the bin; or `NOW`, what comes from homes before that one.

    Work that stays keeps its devices.
    """
    for device in range(home.devices):
        free[device] = home.gpu_free[when, device]
    j = head
    while j >= 0 and movers[j].devices and when == LATER:
        if movers[j].home == b:
            for device in range(home.devices):
                free[device] -= movers[j].share * (movers[j].gpus >> device & 1)
        j = movers[j].next
    j = head
    while j >= 0 and movers[j].devices:
        comes = movers[j].home != b and (when == LATER or movers[j].home < before)
        if comes and not _take_devices(movers[j], free, home.devices):
            return False
        j = movers[j].next
    return True


@kernel
def _devices_needed(movers: Array, head: int, free: Array) -> int:
    devices, j = 0, head
    while j >= 0 and movers[j].devices and devices <= MAX_GPUS:
        if movers[j].share == 1000 or not _take_devices(movers[j], free, devices):
            for device in range(devices, min(MAX_GPUS, devices + movers[j].devices)):
                free[device] = 1000 - movers[j].share
            devices += movers[j].devices
        j = movers[j].next
    return devices


@kernel
def _clashes(movers: Array, head: int, present: Array) -> bool:
    """Whether `shares_with` keeps a bin's work from these tenants, or from each other."""
    for word in range(WORDS):
        bits, barred, j = present[word], 0, head
        while j >= 0:
            bits |= (movers[j].bit >> 6 == word) << (movers[j].bit & 63)
            barred |= movers[j].clash[word]
            j = movers[j].next
        if bits & barred:
            return True
    return False


@kernel
def _hole(lot: Row, inverse: Array, rent: float, demand: Array, mix: Array, tally: Row) -> float:
    """What the next arrival will draw from a bin's slack. Only GPUs come in sizes coarse enough to matter."""
    slack, group = lot.slack, max(0, lot.group)
    if not (slack[GPU] and rent):
        return 0.0
    drawn = 0.0
    for m in range(demand[group, lot.family, 0], demand[group, lot.family, 1]):
        size = mix[m]
        if size.share > slack[GPU]:
            break
        is_held = (size.cpu <= slack[0]) & (size.memory <= slack[1]) & (size.devices == 1)
        drawn += is_held * size.load * size.worth
    tally.work += 8
    part = min(slack[0] * inverse[0], slack[1] * inverse[1], slack[GPU] * inverse[GPU])
    drawn *= tally.hole_uses / (demand[group, lot.family, 2] + THIN_DEMAND)
    return float(min(drawn, tally.hole_part * part * rent))


@kernel
def take(board: Board, lot: Row, sign: int) -> None:
    """Take what a bin's machine needs from its offer and the stores (+1), or put that back (-1)."""
    if lot.offer >= 0:
        board.offers[lot.offer].stock -= sign
    board.stores[LICENCE_POOL].left -= sign * lot.cores
    if lot.draw:
        tally, store = board.tally[0], board.stores[lot.commitment]
        unused = max(0.0, store.left)
        store.left -= sign * lot.draw
        tally.total += tally.prepaid * (max(0.0, store.left) - unused)


@kernel
def _rebate(stores: Array, tally: Row, commitment: int, draw: int) -> float:
    return float(tally.prepaid * min(draw, max(0.0, stores[commitment].left))) if commitment > 0 else 0.0


@kernel
def _licence(stores: Array, offer: Row) -> int:
    """What the owned licences would take off its bill."""
    return int(offer.licence * (0 < offer.cores <= stores[LICENCE_POOL].left))


@kernel
def _rent(board: Board, lot: Row, away: float, volume: float, most: float, limit: float) -> float:
    """Give the bin the cheapest machine of its family that costs under `limit`. Returns its cost, if any."""
    offers, stores, tally = board.offers, board.stores, board.tally[0]
    load, free = tally.load[LATER], tally.gpu_free
    if tally.has_sharing and _clashes(board.movers, lot.head, tally.nobody):
        return 0.0
    start, stop = board.shelves[lot.family], board.shelves[lot.family + 1]
    devices, cost, rebate = _devices_needed(board.movers, lot.head, free), 0.0, 0.0
    tally.work += (stop - start) // 4
    for row in range(start, stop):
        offer = offers[row]
        rate, billed, covered = offer.full, offer.billed, 0.0
        if offer.cores or offer.commitment > 0:
            billed -= _licence(stores, offer)
            rate -= tally.micro * (offer.billed - billed)
            covered = _rebate(stores, tally, offer.commitment, billed)
        if away + rate - covered < limit and offer.devices >= devices and fits(load, offer.room, tally.dims):
            whole = away + rate + offer.attached * volume
            if whole - covered < limit and offer.stock >= 1 and billed <= most:
                cost, rebate, limit, lot.offer = whole, covered, whole - covered, row
    if lot.offer >= 0:
        offer = offers[lot.offer]
        licence = _licence(stores, offer)
        lot.cores, lot.commitment = offer.cores * (licence > 0), offer.commitment
        lot.draw = (offer.billed - licence) * (offer.commitment > 0)
        for d in range(4):
            lot.slack[d] = offer.room[d] - load[d]
        lot.slack[GPU] = min(lot.slack[GPU], max(1000.0 * (offer.devices - devices), _widest(free, devices)))
        if not rebate:
            cost -= _hole(lot, offer.inverse, offer.full, board.demand, board.mix, tally)
    return cost


@kernel
def price(board: Board, b: int) -> None:
    """Choose the bin's machine, and bring its cost, its slack and the totals up to date."""
    movers, tally, lot = board.movers, board.tally[0], board.bins[b]
    dims, load, early, free = tally.dims, tally.load[LATER], tally.load[NOW], tally.gpu_free
    has_home, before = b < len(board.homes), len(board.homes) if tally.at_once else b
    for d in range(dims):
        load[d] = early[d] = 0.0
    away = at_home = volume = lot.worth = 0.0
    coming, is_closed, most, j = 0, False, np.inf, lot.head
    while j >= 0:
        mover = movers[j]
        side = board.sides[mover.kind, lot.family]
        away, most = away + side.rate + mover.toll, min(most, side.most)
        at_home += mover.stay if mover.home == b else side.rate + mover.toll
        volume, lot.worth = volume + mover.volume, lot.worth + mover.worth
        for d in range(dims):
            load[d] += mover.need[d]
        if has_home and mover.home != b:
            coming, is_closed = coming + 1, is_closed | board.closed[mover.kind, b]
            for d in range(dims if mover.home < before else 0):
                early[d] += mover.need[d]
        j = mover.next
    tally.work += 6 + lot.count
    take(board, lot, -1)
    cost, rebate, lot.offer, lot.cores, lot.draw = (BARRED + away) * (lot.count > 0), 0.0, -1, 0, 0
    for d in range(4):
        lot.slack[d] = 0.0

    if has_home and not is_closed:
        home = board.homes[b]
        lot.group = lot.group if lot.count else home.group[LATER]
        holds = fits(load, home.room[LATER], dims) and home.group[LATER] in (-1, lot.group)
        if holds and early[0]:
            holds = fits(early, home.room[NOW], dims) and home.group[NOW] in (-1, lot.group)
            holds = holds and _packs(movers, lot.head, b, home, NOW, before, free)
        holds = holds and not (tally.has_sharing and coming and _clashes(movers, lot.head, home.present))
        if holds and _packs(movers, lot.head, b, home, LATER, before, free):
            for d in range(4):
                lot.slack[d] = home.room[LATER, d] - load[d]
            lot.slack[GPU] = _widest(free, home.devices)
            cost = at_home + home.attached * volume + home.rate * (lot.count > 0)
            lot.commitment, lot.draw = home.commitment, home.draw * (lot.count > 0)
            rebate = _rebate(board.stores, tally, lot.commitment, lot.draw)
            if (lot.count or home.is_kept) and not rebate:
                cost -= _hole(lot, home.inverse, home.rent, board.demand, board.mix, tally)

    if lot.count and tally.step and cost - rebate > away:
        rented = _rent(board, lot, away, volume, most, cost - rebate)
        cost = rented if lot.offer >= 0 else cost
    take(board, lot, +1)

    moved = coming if has_home and lot.offer < 0 else lot.count
    tally.total, tally.moved = tally.total + cost - lot.cost, tally.moved + moved - lot.moved
    lot.cost, lot.moved = cost, moved


@kernel
def shift(movers: Array, bins: Array, j: int, to: int) -> None:
    """Take a mover from its bin to another. Either may be -1, for none."""
    mover = movers[j]
    if mover.bin >= 0:
        lot = bins[mover.bin]
        lot.count -= 1
        if lot.head == j:
            lot.head = mover.next
        else:
            before = lot.head
            while movers[before].next != j:
                before = movers[before].next
            movers[before].next = mover.next
    mover.bin = to
    if to >= 0:
        lot = bins[to]
        lot.count, lot.group = lot.count + 1, mover.group
        if lot.head < 0 or lot.head > j:
            mover.next, lot.head = lot.head, j
        else:
            before = lot.head
            while 0 <= movers[before].next < j:
                before = movers[before].next
            mover.next, movers[before].next = movers[before].next, j
