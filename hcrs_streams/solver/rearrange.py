"""From running work that may move to the changes that would pay, by way of a `Board`."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from hcrs_streams.events.codec import Json
from hcrs_streams.events.models import GPU, STORAGE
from hcrs_streams.events.quantities import HOUR_MS, MICRO, MILLI
from hcrs_streams.policy import checks, prices
from hcrs_streams.policy.hosts import PURCHASE, REGION, Family, Host, Workload, domain_of
from hcrs_streams.solver import regroup, tuning
from hcrs_streams.solver.board import (
    BARRED,
    BIN,
    LATER,
    NOW,
    SIDE,
    STORE,
    Board,
    home_dtype,
    mover_dtype,
    offer_dtype,
    tally_dtype,
)
from hcrs_streams.solver.catalog import LICENCE_POOL, PREPAID_PART, commitment_pool
from hcrs_streams.solver.changes import Change, Outcome
from hcrs_streams.solver.layout import Array
from hcrs_streams.solver.solver import Solver


@dataclass(slots=True)
class Brief:
    """Work may count on room that others leave only on a host that comes before its own in `hosts`."""

    now_ms: int
    outlook: Json
    hosts: list[Host]
    work: list[Workload]
    # How long both copies of a workload are expected to be paid for.
    overlap_ms: int
    most_moved: int
    # Instances that are about to be returned, and so will leave their commitment to others.
    ending: Collection[Host] = ()
    # Hosts that take no more work, and families that take none of this.
    closed: Collection[Host] = ()
    is_barred: Callable[[Family], bool] | None = None
    # Whether no move may wait for another; and whether the work has to go, whatever that costs.
    at_once: bool = False
    must_leave: bool = False
    # An operator has asked for these moves, so they pay no toll.
    is_approved: bool = False
    # The part of a full search that is made.
    effort: float = 1


def rearrange(solver: Solver, brief: Brief) -> list[Change]:
    """The best change comes first. In each place, work that need not wait for room does."""
    setting = _Setting(solver, brief)
    board = setting.board()
    regroup.anneal(board)
    return Outcome(board, solver.tables, brief.hosts, setting.work, brief.now_ms).changes()


def _kind_key(workload: Workload) -> object:
    """Work of one kind meets the same terms everywhere."""
    is_special = workload.timing or workload.spec.terms.spread or workload.spec.need[STORAGE]
    return workload if is_special else workload.spec.key


class _Setting:
    """Families are numbered in the order of their names, as the masks' own numbers depend on history."""

    def __init__(self, solver: Solver, brief: Brief) -> None:
        self.brief, self.world, self.hosts = brief, solver.world, brief.hosts
        self.work = sorted(brief.work, key=lambda workload: -workload.spec.need[GPU])
        kinds: dict[object, int] = {}
        self.kind_of = np.array([kinds.setdefault(_kind_key(w), len(kinds)) for w in self.work])
        self.kinds = [self.work[j] for j in np.unique(self.kind_of, return_index=True)[1].tolist()]
        self.problem = solver.pose_bare(brief.now_ms, brief.outlook, [w.spec for w in self.kinds])
        self.tables, self.weight = solver.tables, float(self.problem.run["cost_weight"][0])
        self.last_arrival_ms = solver.history.recent[-1][1] if solver.history.recent else 0
        self.width = self.problem.classes["need"].shape[1]
        self.families = sorted(self.tables.masks.families)
        self.numbers = np.array([self.tables.masks.families[family] for family in self.families])
        rank = np.argsort(self.numbers)
        self.sites = self.tables.sites_of(self.hosts)
        self.family_of_home = rank[self.sites["family"]]
        offered = rank[self.problem.supply["family"][len(self.tables.kinds) :]]
        self.shelves = np.searchsorted(offered, np.arange(len(self.families) + 1))
        self.left_ms = {workload: max(1, workload.remaining_ms(brief.now_ms)) for workload in self.work}

    def board(self) -> Board:
        offers = np.zeros(len(self.tables.offer_keys), offer_dtype(self.width))
        regroup.stock(self.problem, offers)
        homes, (sides, closed) = self._homes(), self._sides()
        movers = self._movers(homes, sides, offers)
        bins = np.zeros(len(homes) + len(movers) + 1, BIN)
        bins["head"] = bins["offer"] = bins["group"] = -1
        bins["family"][: len(homes)] = self.family_of_home
        demand = np.ascontiguousarray(self.problem.demand[:, self.numbers])
        stores, tally = self._stores(homes), self._tally()
        return Board(
            movers, homes, bins, offers, self.shelves, stores, sides, closed, demand, self.problem.mix, tally
        )

    def _stores(self, homes: Array) -> Array:
        """As they would be without the movable work. An instance keeps its licences through a handover."""
        world = self.world
        left = [self.problem.pools[LICENCE_POOL]]
        left += [prices.unused_cover(world, name) for name in world.policy.pricing.commitments]
        for host in self.brief.ending:
            if pool := commitment_pool(world, host.family):
                left[pool] += host.price
        stores = np.zeros(len(left), STORE)
        stores["left"] = left + np.bincount(homes["commitment"], homes["draw"], len(left))
        return stores

    def _tally(self) -> Array:
        brief, masks, tallies = self.brief, self.tables.masks, np.zeros(1, tally_dtype(self.width))
        tally = tallies[0]
        tally["dims"], tally["top"], tally["random"] = masks.dims, len(self.hosts), brief.now_ms % 2**48
        tally["most_moved"], tally["at_once"] = brief.most_moved, brief.at_once
        tally["most_lifted"] = max(64, min(brief.most_moved, len(self.work)))
        tally["micro"], tally["prepaid"] = self.weight / MICRO, (1 - PREPAID_PART) * self.weight / MICRO
        tally["has_sharing"], tally["heat"] = masks.sharing.clashes.any(), tuning.MOVING_HEAT
        tally["budget"] = brief.effort * min(
            tuning.MOST_MOVING_WORK, tuning.WORK_PER_MOVER * (len(self.work) + 2)
        )
        if not brief.at_once:
            hope = max(0, 1 - (brief.now_ms - self.last_arrival_ms) / tuning.HOLE_KEPT_MS)
            tally["hole_uses"], tally["hole_part"] = hope * tuning.HOLE_USES, tuning.HOLE_PART
        return tallies

    def _friction(self, left_ms: float | Array) -> Array:
        """The part of a rent that leaving it has to save: what is paid twice, and the policy's margin."""
        margin = self.world.policy.rebalance.min_saving_percent / MICRO
        return np.minimum(1, margin + self.brief.overlap_ms / np.minimum(left_ms, tuning.HORIZON_MS))

    def _homes(self) -> Array:
        sites, now_ms, left_ms = self.sites, self.brief.now_ms, self.left_ms
        homes = np.zeros(len(sites), home_dtype(self.width))
        for name in ("devices", "attached", "present"):
            homes[name] = sites[name]
        for name in ("room", "gpu_free", "group"):
            homes[name] = sites[name][:, None]
        homes["inverse"] = sites["inverse"][:, :4]
        going, facts, gpu_free = [], [], homes["gpu_free"]
        for b, host in enumerate(self.hosts):
            fixed_ms, last_ms = 0, 1
            for workload in host.work.values():
                if workload.is_leaving or workload in left_ms:
                    going.append((b, workload.spec))
                    last_ms = max(last_ms, left_ms.get(workload, 0))
                    for device in workload.gpus:
                        gpu_free[b, LATER, device] += min(MILLI, workload.spec.need[GPU])
                elif fixed_ms < tuning.KEPT_MS:
                    fixed_ms = max(1, fixed_ms, workload.remaining_ms(now_ms))
            facts.append(
                (fixed_ms, last_ms, host.price * (host.family[PURCHASE] != "reserved"), host.is_standing)
            )
        rows, specs = zip(*going, strict=True)
        np.add.at(homes["room"][:, LATER], list(rows), self.tables.masks.classes(specs)["need"])
        fixed, last, billed, is_standing = np.array(facts, float).T
        rate = self.weight * (billed / MICRO + sites["interruption"])
        friction = self._friction(np.where(last > 1, last, np.inf))
        part = (1 - np.minimum(1, fixed / tuning.KEPT_MS)) * (1 - friction)
        homes["rate"] = rate * part
        if self.world.policy.pricing.commitments:
            homes["commitment"] = [commitment_pool(self.world, host.family) for host in self.hosts]
            homes["draw"] = billed * part * (homes["commitment"] > 0)
        is_owned = [host.rented_ms is None for host in self.hosts]
        # Room on a node is worth something only while nodes are scarce.
        homes["rent"] = np.where(is_owned, (self.weight * sites["rent"] + rate) * (sites["rent"] > 0), rate)
        homes["is_kept"] = fixed + is_standing > 0
        homes["group"][:, LATER] = np.where(fixed, homes["group"][:, NOW], -1)
        return homes

    def _sides(self) -> tuple[Array, Array]:
        brief, classes = self.brief, self.problem.classes
        terms = self.problem.terms[classes["profile"]][:, self.numbers]
        sides = np.empty(terms.shape, SIDE)
        sides["rate"] = np.where(terms["rule"] == 0, terms["rate"], BARRED)
        sides["most"] = classes["ceiling"][:, None] - np.ceil(
            (terms["egress"] + classes["volume"][:, None]) * MICRO
        )
        closed = np.zeros((len(classes), len(self.hosts)), bool)
        closed[:] = [host in brief.closed for host in self.hosts]
        if brief.is_barred:
            sides["rate"][:, [brief.is_barred(family) for family in self.families]] = BARRED
        for kind, workload in enumerate(self.kinds):
            if workload.timing or workload.spec.need[STORAGE] or not workload.spec.is_simple:
                self._narrow(workload, classes[kind], sides[kind], closed[kind])
        return sides, closed

    def _narrow(self, workload: Workload, kind: Array, sides: Array, closed: Array) -> None:
        """The rules and costs that few workloads have."""
        world, spec, rates, home = self.world, workload.spec, sides["rate"], workload.host
        assert home
        if not checks.is_evictable(workload):
            rates[[family[PURCHASE] == "spot" for family in self.families]] = BARRED
        if world.uses_site_resource(spec):
            rates[[checks.site_room(world, spec, family[REGION]) == 0 for family in self.families]] = BARRED
        if workload.job and (spread := spec.terms.spread):
            # The search does not count a spread, so a domain needs room for all the replicas in the look.
            fellows = [w.domain for w in self.work if w.job is workload.job]
            others, most = workload.job.domains - Counter(fellows), spread.max - len(fellows)
            if spread.over == "host":
                closed |= [others[host.name] > most for host in self.hosts]
            else:
                rates[[others[domain_of(spread.over, "", f)] > most for f in self.families]] = BARRED
        if spec.terms.max_cost_per_hour is not None:
            sizes = self.sites["inverse"][:, [0, 1, GPU]] @ kind["need"][[0, 1, GPU]]
            shares = np.minimum(1, (sizes + 1e-6) / (sizes + self.sites["weight"] - 4e-6))
            closed |= np.ceil(self.sites["billed"] * shares) > sides["most"][self.family_of_home]
        if gibibytes := spec.need[STORAGE] / 2**30:
            per_gb = [world.egress_per_gb(home.family[REGION], family[REGION]) for family in self.families]
            hours = min(self.left_ms[workload], tuning.HORIZON_MS) / HOUR_MS
            rates += self.weight * gibibytes / hours / MICRO * np.array(per_gb)

    def _movers(self, homes: Array, sides: Array, offers: Array) -> Array:
        brief, work, kinds = self.brief, self.work, self.problem.classes
        needs = np.ascontiguousarray(kinds["need"][:, : self.tables.masks.dims])
        found = regroup.appraise(needs, sides, offers, self.shelves)[self.kind_of]
        movers, row_of = (
            np.zeros(len(work), mover_dtype(self.width)),
            {h: b for b, h in enumerate(self.hosts)},
        )
        for name in ("need", "group", "share", "devices", "bit", "clash", "volume"):
            movers[name] = kinds[name][self.kind_of]
        movers["volume"] *= self.weight
        movers["bin"], movers["kind"] = -1, self.kind_of
        movers["home"] = home = np.array([row_of[workload.host] for workload in work if workload.host])
        masks = np.array([sum(1 << device for device in workload.gpus) for workload in work], np.uint64)
        movers["gpus"] = masks.view(np.int64)
        movers["alone"], movers["favourites"] = found["alone"], found["favourites"]
        stay = self.problem.terms["rate"][kinds["profile"][self.kind_of], self.sites["family"][home]]
        # Work that nothing new could take is worth its part of its host.
        share = (movers["need"][:, :4] * homes["inverse"][home]).max(axis=1)
        worth = np.where(found["worth"] < BARRED, found["worth"], stay + share * homes["rate"][home])
        movers["worth"], movers["stay"] = worth + 1e-9, stay + brief.must_leave * tuning.LAST_RESORT
        movers["toll"] = self._tolls(stay, worth, movers["devices"] > 0)
        return movers

    def _tolls(self, stay: Array, worth: Array, has_gpus: Array) -> Array:
        """Where work comes and goes, a small saving is soon undone, or would have come by itself."""
        now_ms, left_ms = self.brief.now_ms, np.array(list(self.left_ms.values()), float)
        quiet_ms = sorted(now_ms - host.changed_ms for host in self.hosts if host.work)
        unrest = tuning.SETTLED_MS / (tuning.SETTLED_MS + quiet_ms[len(quiet_ms) // 4])
        hourly = np.array([w.moves * HOUR_MS / (now_ms - w.since_ms + 2 * HOUR_MS) for w in self.work])
        sort = has_gpus.astype(int)
        typical = (np.bincount(sort, worth) / np.maximum(1, np.bincount(sort)))[sort]
        toll = (unrest + tuning.WEARINESS * hourly**2) * (
            tuning.TOLL * typical + self.weight * tuning.FLAT_TOLL
        )
        haste = tuning.HASTE * self.brief.overlap_ms / left_ms
        return np.asarray(
            toll * (not self.brief.is_approved) + worth * haste + stay * self._friction(left_ms)
        )
