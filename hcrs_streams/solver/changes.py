"""Reads the changes that would pay off an annealed `Board`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hcrs_streams.policy import prices
from hcrs_streams.policy.hosts import Host, Workload
from hcrs_streams.solver.board import Board
from hcrs_streams.solver.catalog import LICENCE_POOL
from hcrs_streams.solver.tables import Tables


@dataclass(slots=True)
class Change:
    """Moves that stand or fall together. A host without a name is an instance to rent."""

    places: dict[Host, list[Workload]] = field(default_factory=dict)
    gain: float = 0
    # The limited offers, the licences and the commitments that it counts on, each as a word.
    scarce: set[str] = field(default_factory=set)


def _linked(pairs: list[tuple[int, int]]) -> dict[int, set[int]]:
    """For each member of a pair, all that a chain of pairs leads to."""
    linked: dict[int, set[int]] = {}
    for pair in pairs:
        group = set().union(*(linked.get(b, {b}) for b in pair))
        linked.update(dict.fromkeys(group, group))
    return linked


def _shared_savings(board: Board, sources: list[int]) -> dict[int, float]:
    """What more each commitment pays for, if emptying these homes might leave a part of it unused.

    The moves that draw on such a commitment or give back to it stand or fall together.
    """
    stores, homes = board.stores, board.homes[sources]
    most = stores["was"] + np.bincount(homes["commitment"], homes["draw"], len(stores))
    saved = board.tally["prepaid"][0] * (np.maximum(0, stores["was"]) - np.maximum(0, stores["left"]))
    return {pool: float(saved[pool]) for pool in range(LICENCE_POOL + 1, len(stores)) if most[pool] > 0}


class Outcome(NamedTuple):
    """`hosts` and `work` are the board's homes and movers, in its order."""

    board: Board
    tables: Tables
    hosts: list[Host]
    work: list[Workload]
    now_ms: int

    def changes(self) -> list[Change]:
        board, movers, bins = self.board, self.board.movers, self.board.bins
        is_new = bins["offer"][movers["bin"]] >= 0
        is_late = ~is_new & (movers["home"] > movers["bin"])
        moved = np.flatnonzero(is_new | (movers["bin"] != movers["home"]))
        moved = moved[np.argsort(is_late[moved], kind="stable")]
        routes = list(zip(movers["home"][moved].tolist(), movers["bin"][moved].tolist(), strict=True))
        shared = _shared_savings(board, sorted({home for home, _ in routes}))
        stores_of = ((b, -int(bins["commitment"][b])) for route in routes for b in route)
        linked = _linked([*routes, *(pair for pair in stores_of if -pair[1] in shared)])
        changes: dict[int, Change] = defaultdict(Change)
        for b, group in sorted(linked.items()):
            gain = shared[-b] if b < 0 else bins["was"][b] - bins["cost"][b]
            changes[min(group)].gain += float(gain)
        places: dict[int, Host] = {}
        for j, (home, b) in zip(moved.tolist(), routes, strict=True):
            if (change := changes[min(linked[b])]).gain > 1e-7:
                places[b] = places.get(b) or self._place(b)
                change.places.setdefault(places[b], []).append(self.work[j])
                change.scarce.update(self._scarce(b, shared.keys() & bins["commitment"][[home, b]].tolist()))
        return sorted((change for change in changes.values() if change.places), key=lambda c: -c.gain)

    def _scarce(self, b: int, commitments: set[int]) -> Iterator[str]:
        providers = list(self.tables.world.policy.pricing.commitments)
        yield from (f"commitment:{providers[pool - LICENCE_POOL - 1]}" for pool in commitments)
        if self.board.bins["cores"][b]:
            yield "licences"
        if (row := self.board.bins["offer"][b]) >= 0 and self.board.offers["stock"][row] < np.inf:
            yield "|".join(self.tables.offer_keys[row]).replace(" ", "_")

    def _place(self, b: int) -> Host:
        if (row := int(self.board.bins["offer"][b])) < 0:
            return self.hosts[b]
        offer, licensed = (
            self.tables.world.offers[self.tables.offer_keys[row]],
            bool(self.board.bins["cores"][b]),
        )
        return prices.instance(self.tables.world, "", 0, offer, self.now_ms, licensed)
