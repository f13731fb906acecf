"""The part of a cell's state that says what runs where, until when, and at whose cost."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from hcrs_streams.engine.lines import tally
from hcrs_streams.engine.roster import Roster
from hcrs_streams.engine.timers import Timers
from hcrs_streams.events.codec import Json, Spec
from hcrs_streams.events.models import NOTHING
from hcrs_streams.events.quantities import DAY_MS, HOUR_MS, MICRO, format_time, parse_time
from hcrs_streams.events.reasons import Cause, Released
from hcrs_streams.policy.accounts import Account
from hcrs_streams.policy.catalog import SOURCE, Copy
from hcrs_streams.policy.hosts import NEVER_MS, REGION, Host, Workload, add, domain_of

TOKEN_LIFE_MS = DAY_MS
REISSUE_AFTER_MS = 20 * HOUR_MS
_OF_AN_ALLOCATION = (
    "allocation",
    "gpus",
    "reads",
    "site",
    "cost",
    "priority",
    "token_ms",
    "started_ms",
    "endpoint",
)
_FINAL = (Released.COMPLETED, Released.EXPIRED)


class Leases(Roster):
    def __init__(self, cell: int) -> None:
        super().__init__(cell)
        self.lease_timers: Timers[Workload] = Timers()
        self.running_by_priority: Counter[int] = Counter()
        self.movable_running = self.last_placed_ms = 0
        # The allocations that moves have replaced and that are not released yet, by id.
        self.leaving: dict[str, Workload] = {}
        # Kept only once somebody has asked for an allocation by its id.
        self._by_allocation: dict[str | None, Workload] | None = None
        # Told when a workload starts (+1) or stops (-1).
        self.on_work: Callable[[Spec, int], None] | None = None

    def allocated(self, allocation: str) -> Workload | None:
        if self._by_allocation is None:
            self._by_allocation = {
                w.allocation: w for host in self.hosts.values() for w in host.work.values()
            }
        return self._by_allocation.get(allocation)

    def grant(self, workload: Workload, host: Host, gpus: list[int], expires_ms: int | None) -> Json:
        """What an allocation and a renewal both say, which is what their token proves."""
        spec = workload.spec
        fields = {
            "tenant": spec.tenant,
            "workload": workload.id,
            "host": host.name,
            "region": host.family[REGION],
            "resources": spec.resources,
            "gpus": gpus,
            "expires": None if expires_ms is None else format_time(expires_ms),
            "classifications": self.world.tag_names(spec),
            "policy_version": self.world.policy.version,
        }
        return fields if workload.replica is None else fields | {"replica": workload.replica}

    def book(self, workload: Workload, host: Host | None) -> None:
        """A reservation counts against the tenant's quota from when it is accepted."""
        if workload.booked:
            del self.touch(workload.booked).booked[workload.key]
            self._count_use(workload.spec, -1)
        workload.booked = host
        if host:
            self.touch(host).booked[workload.key] = workload
            self._count_use(workload.spec, +1)

    def _count_use(self, spec: Spec, sign: int) -> None:
        use = self.world.tenant_use
        used = use[spec.tenant] = add(use.get(spec.tenant, NOTHING), spec.need, sign)
        if not used[0]:
            del use[spec.tenant]

    def _allocate(self, workload: Workload, decision: Json) -> None:
        spec, now_ms, host, expires = (
            workload.spec,
            self.now_ms,
            self.hosts[decision["host"]],
            decision["expires"],
        )
        if is_move := workload.host is not None:
            self._leave(workload)
            workload.moved_ms, workload.is_pinned = now_ms, decision["cause"] == Cause.SLA
            workload.moves += 1
        else:
            self.queue.remove(workload)
            if workload.booked:
                self.book(workload, None)
            workload.since_ms = self.last_placed_ms = now_ms
            workload.expected_ms = self.history.started(spec, now_ms)
        workload.allocation, workload.gpus, workload.reason = decision["id"], tuple(decision["gpus"]), None
        workload.token_ms = now_ms
        if (data := decision.get("dataset")) and data["tier"] != SOURCE:
            workload.reads = Copy(data["region"], data["tier"], data["version"])
        elif workload.reads:
            workload.reads = None
        workload.expires_ms = None if expires is None else parse_time(expires)
        workload.cost, workload.priority = (
            round((decision.get("budget_per_hour") or decision["cost_per_hour"]) * MICRO),
            decision.get("priority", 0),
        )
        self.occupy(workload, host, +1)
        self.watch_lease(workload)
        if workload.twin:
            self.keep_domain(workload.twin)
        if self.levels:
            self.note_warmth(spec, host, starts=True)
        if spec.tenant in self.world.accounts:
            self._charge(workload, +1)
            self.world.accounts[spec.tenant].tokens += 0 if is_move else spec.terms.tokens or 0

    def _leave(self, workload: Workload) -> None:
        """Hand the workload's allocation to a copy, which holds its room until the handover ends."""
        old = replace(workload, key=f"{workload.key}\t{workload.allocation}", job=None, window=())
        old.is_leaving, old.due_ms, old.twin, workload.twin = True, None, workload, old
        self.leaving[old.allocation or ""] = old
        self.occupy(old, host := self._end_lease(workload), +1)
        self._charge(old, +1)
        self.occupy(workload, host, -1)
        workload.started_ms, workload.endpoint, workload.window = 0, None, ()

    def keep_domain(self, old: Workload) -> None:
        """No other replica may take the place in a spread to which a failed move would return."""
        new = old.twin
        if old.spec.terms.spread and new and new.job and old.domain != new.domain:
            old.kept_domain = old.domain
            new.job.domains[old.domain] += 1

    def _free_domain(self, old: Workload) -> None:
        if old.kept_domain and old.twin and old.twin.job:
            old.twin.job.domains[old.kept_domain] -= 1
        old.kept_domain = None

    def follow_family(self, host: Host) -> None:
        """A node may come to state another zone, by which spreads then count its work."""
        for workload in host.work.values() if not host.replaced else ():
            if workload.site != host.family:
                job = workload.job if workload.spec.terms.spread else None
                if job:
                    job.domains[workload.domain] -= 1
                workload.site = host.family
                if job:
                    job.domains[workload.domain] += 1
                if old := workload if workload.is_leaving else workload.twin:
                    self._free_domain(old)
                    self.keep_domain(old)

    def _let_go(self, old: Workload) -> None:
        assert old.host and old.twin
        self._free_domain(old)
        self._charge(old, -1)
        self.occupy(old, old.host, -1)
        old.twin.twin = None
        if host := old.twin.host:
            self.world.touched_hosts[host.name] = host
        del self.leaving[old.allocation or ""]

    def _fall_back(self, workload: Workload, old: Workload) -> None:
        """The new allocation is lost, so the workload takes up the one that it was leaving."""
        assert old.host
        for name in _OF_AN_ALLOCATION:
            setattr(workload, name, getattr(old, name))
        workload.moved_ms, workload.is_pinned = self.now_ms, old.is_pinned
        self.occupy(workload, old.host, +1)
        self._charge(workload, +1)
        self.watch_lease(workload)
        self._let_go(old)

    def _charge(self, workload: Workload, sign: int) -> None:
        if account := self.world.accounts.get(workload.spec.tenant):
            account.charge(sign * workload.cost, self.now_ms, workload.held_until_ms)

    def _open_accounts(self) -> None:
        """For a new period or a new budget. What runs is charged from the period's start or its own."""
        world, fresh = self.world, {}
        budgets = {name: rules.budget for name, rules in world.policy.tenants.items() if rules.budget}
        for name, budget in budgets.items():
            account = world.accounts.get(name)
            if not account or account.period_ms != budget.period or account.end_ms <= self.now_ms:
                fresh[name] = Account(budget.period, (self.now_ms // budget.period + 1) * budget.period)
        for workload in (*self.workloads.values(), *self.leaving.values()) if fresh else ():
            if workload.host and workload.spec.tenant in fresh:
                fresh[workload.spec.tenant].charge(workload.cost, workload.placed_ms, workload.held_until_ms)
        world.accounts = {name: fresh.get(name) or world.accounts[name] for name in budgets}

    def occupy(self, workload: Workload, host: Host, sign: int) -> None:
        spec, site = workload.spec, workload.site or host.family
        host.hold(workload, sign)
        workload.host, workload.site = (host, site) if sign > 0 else (None, None)
        self.world.touched_hosts[host.name], host.changed_ms = host, self.now_ms
        if spec.terms.movable:
            self.movable_running += sign
        if self.levels:
            self.count_levels(spec, host, sign)
        if self._by_allocation is not None:
            if sign > 0:
                self._by_allocation[workload.allocation] = workload
            elif self._by_allocation[workload.allocation] is workload:
                del self._by_allocation[workload.allocation]
        if spec.terms.near:
            self.count_reader(spec, host, sign)
        if self.followers and workload.name in self.followers:
            self.locate(workload.name)
        self.bill.count_work(spec, host, site[REGION], sign)
        self._count_use(spec, sign)
        tally(self.running_by_priority, workload.priority, sign)
        if self.on_work:
            self.on_work(spec, sign)
        for name, amount in spec.named.items():
            self.world.site_use[site[REGION], name] += sign * amount
        if workload.job:
            workload.job.regions[site[REGION]] += sign
            if spec.terms.spread:
                workload.job.domains[domain_of(spec.terms.spread.over, host.name, site)] += sign
        if len(host.work) == (sign > 0):
            if host.rented_ms is None:
                self.bill.count_host(host, sign)
            elif host.work:
                del self.idle_instances[host.name]
            else:
                self.idle_instances[host.name] = host

    def watch_lease(self, workload: Workload) -> None:
        expires_ms = workload.expires_ms or NEVER_MS
        outlives_token = expires_ms > workload.token_ms + TOKEN_LIFE_MS
        due_ms = workload.token_ms + REISSUE_AFTER_MS if outlives_token else expires_ms
        workload.due_ms = min(due_ms, workload.simulated_end_ms) if workload.timing else due_ms
        self.lease_timers.add(workload.due_ms, workload)

    def _end_lease(self, workload: Workload) -> Host:
        if workload.host is None or workload.due_ms is None:
            raise KeyError(f"{workload.key} is not running")
        self.lease_timers.cancel(workload.due_ms, workload)
        self._charge(workload, -1)
        return self.touch(workload.host)

    def _renew(self, workload: Workload, expires: str | None) -> None:
        self._end_lease(workload)
        if (old := workload.twin) and old.host:
            self._charge(old, -1)
            self.touch(old.host)
        workload.expires_ms, workload.token_ms = None if expires is None else parse_time(expires), self.now_ms
        for copy in filter(None, (workload, old)):
            self._charge(copy, +1)
        self.watch_lease(workload)

    def _release(self, workload: Workload, reason: str) -> None:
        if self.levels and workload.host:
            self.note_warmth(workload.spec, workload.host, starts=False)
        if workload.is_leaving:
            self._let_go(workload)
            return
        self.occupy(workload, self._end_lease(workload), -1)
        finished = reason in _FINAL
        if workload.twin:
            assert not finished
            workload.failed_moves += 1
            self._fall_back(workload, workload.twin)
            return
        workload.refusals += reason == Released.REFUSED
        self.history.stopped(workload.spec, workload.since_ms, self.now_ms, workload.expected_ms, finished)
        if finished:
            self._end(workload, remember=True)
            return
        workload.allocation = workload.expires_ms = workload.due_ms = workload.reads = None
        workload.token_ms = workload.expected_ms = workload.cost = workload.priority = 0
        workload.gpus, workload.since_ms = (), self.now_ms
        workload.started_ms, workload.endpoint, workload.window, workload.is_pinned = 0, None, (), False
        self.queue.add(workload, self.now_ms)
