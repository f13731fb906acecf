"""A cell's state. It changes only through `apply_event` and `apply`, in the engine and in replay alike."""

from hcrs_streams.engine.leases import Leases
from hcrs_streams.engine.parked import Parked
from hcrs_streams.engine.roster import replica_key
from hcrs_streams.engine.service_levels import Served, note_requests
from hcrs_streams.events.codec import Input, Json
from hcrs_streams.events.models import Renew, Verdict
from hcrs_streams.events.quantities import DAY_MS, MICRO, parse_time
from hcrs_streams.events.reasons import Rejected, Rule
from hcrs_streams.events.reports import Execution
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import NEVER_MS, Workload
from hcrs_streams.policy.replays import SignedRecords

ENDED_KEPT_MS = 7 * DAY_MS
RENEWALS_KEPT = 16
VERDICTS_KEPT = 50_000
PAUSE_MS = 60_000


class State(Leases):
    """Each base class holds one part, from `Inventory` up. This one turns records into their changes."""

    def __init__(self, cell: int = 0) -> None:
        super().__init__(cell)
        self.seq = 0
        # The time of the round before this one.
        self.before_ms = 0
        # What the engine carries between rounds, as it last recorded it.
        self.outlook: Json = {}
        self.holds: list[Json] = []
        self.alignment: Json = {}
        self.recommendations: dict[str, Json] = {}
        self.served: dict[str, Served] = {}
        self.signed = SignedRecords()
        # Whether an engine takes note of what changes. In replay nothing does.
        self.is_followed = False
        self._staged: list[Verdict] = []

    def workload_of(self, decision: Json) -> Workload:
        """The one that a decision is about; or the first, if it is about all the waiting replicas."""
        if self.leaving and decision.get("allocation") in self.leaving:
            return self.leaving[decision["allocation"]]
        name = f"{decision['tenant']}/{decision['workload']}"
        if "replica" in decision:
            return self.workloads[replica_key(name, decision["replica"])]
        return self.workloads.get(name) or self._waiting(decision)[0]

    def _waiting(self, decision: Json) -> list[Workload]:
        if "replica" in decision:
            return [self.workload_of(decision)]
        return [w for w in self.members(f"{decision['tenant']}/{decision['workload']}") if not w.host]

    def advance(self, now_ms: int) -> None:
        """Begin a round."""
        if now_ms < self.now_ms:
            raise ValueError("time runs backwards")
        if now_ms > self.now_ms:
            self.bill.accrue(now_ms - self.now_ms)
        self.before_ms, self.now_ms, self.anchors_moved = self.now_ms, now_ms, False
        while (
            self.recommendations
            and parse_time((oldest := next(iter(self.recommendations.values())))["expires"]) <= now_ms
        ):
            del self.recommendations[oldest["id"]]
        self.world.denials.clear()
        if not self.is_followed:
            self.world.touched_hosts.clear()
            self.queue.touched.clear()
        while self.ended and next(iter(self.ended.values()))[1] + ENDED_KEPT_MS < now_ms:
            self.ended.popitem(last=False)
        if self.has_too_many_verdicts:
            self.forget_verdicts()
        if self.world.accounts and now_ms >= self.next_period_ms:
            self._open_accounts()

    @property
    def has_too_many_verdicts(self) -> bool:
        return len(self.world.open_regions) > VERDICTS_KEPT + len(self.workloads)

    @property
    def next_period_ms(self) -> int:
        return min((account.end_ms for account in self.world.accounts.values()), default=NEVER_MS)

    def apply_event(self, given: Input) -> None:
        match given.type:
            case "manifest":
                if self.world.policy.plugins and checks.validators(self.world, given.event.spec):
                    self.park(Parked(given, self.now_ms))
                else:
                    self._add_manifest(given.event)
            case "validation":
                if all(verdict.allow for verdict in given.event.verdicts):
                    self._add_manifest(self._unpark(f"{given.event.tenant}/{given.event.id}").amended(given))
            case "execution":
                self._note_execution(given.event)
            case "instance":
                self.note_instance(given.event)
            case "requests":
                members = self.members(f"{given.event.tenant}/{given.event.workload}")
                note_requests(self.world, self.served, members, given.event, self.now_ms)
            case "approve":
                del self.recommendations[given.key]
            case "dataset":
                self._declare(given)
            case "storage":
                self.note_region(given.event.region)
                self.world.storage[given.event.region, given.event.tier] = given
            case "forecast":
                self.note_forecast(given.event)
            case "renew":
                self._note_renew(given.event)
            case "node":
                self.set_node(given)
                self.follow_family(self.hosts[given.key])
            case "heartbeat":
                self.note_heartbeat(given.event)
            case "silence":
                self.touch(self.hosts[given.event.host]).silent = True
            case "offer":
                self.set_offer(given)
            case "latency" | "egress":
                self.world.set_link(given)
            case "policy":
                self._set_policy(given)
            case "verdict":
                (self._staged.append if given.event.staged else self._note_verdict)(given.event)

    def _set_policy(self, given: Input) -> None:
        world = self.world
        world.set_policy(given)
        world.open_regions, world.denials = {}, {}
        while self._staged:
            self._note_verdict(self._staged.pop(0))
        self.reprice(list(world.rented), prepaid=True)
        self._open_accounts()
        self.choose_levels()
        world.pools.use_bandit = world.policy.spot.bandit

    def _note_verdict(self, verdict: Verdict) -> None:
        world = self.world
        if verdict.deny:
            world.denials[verdict.subject] = verdict.deny
            return
        world.set_verdict(verdict.subject, verdict.regions)

    def forget_verdicts(self) -> None:
        if not self.world.open_regions:
            return
        live = {workload.spec.key for workload in self.workloads.values()}
        live.update(self.warm_classes, (listing.spec.key for listing in self.world.datasets.values()))
        self.world.open_regions = {
            key: regions for key, regions in self.world.open_regions.items() if key in live
        }
        self.world.rules_changed()

    def _note_execution(self, report: Execution) -> None:
        workload = self.allocated(report.allocation)
        assert workload and workload.host
        if report.state == "started":
            workload.started_ms, workload.endpoint = workload.started_ms or self.now_ms, report.endpoint
        elif report.state == "refused" and not workload.host.booked:
            self.pause(workload.host.name, self.now_ms + PAUSE_MS)

    def _note_renew(self, renew: Renew) -> None:
        for workload in self.members(f"{renew.tenant}/{renew.id}") if renew.request_id else ():
            workload.renewals = (*workload.renewals, renew.request_id or "")[-RENEWALS_KEPT:]

    def apply(self, record: Json, workload: Workload | None = None) -> None:
        """A caller that has the workload of an allocation or a release at hand saves looking it up."""
        self.seq = record.get("seq", self.seq)
        match record["type"]:
            case "allocation":
                self._allocate(workload or self.workload_of(record), record)
            case "release":
                self._release(workload or self.workload_of(record), record["reason"])
            case "pending" if "workload" not in record:
                pass
            case "rejection" if (name := f"{record['tenant']}/{record['workload']}") in self.parked:
                fingerprint = self._unpark(name).given.event.fingerprint
                if record["reason"] != Rejected.QUEUE_FULL:
                    self._remember(name, fingerprint)
            case "renewal":
                self._renew(self.workload_of(record), record["expires"])
            case "pending":
                for workload in self._waiting(record):
                    self.queue.tell(workload, record["reason"])
                    self.book(
                        workload, self.hosts[record["host"]] if record["reason"] == Rule.RESERVED else None
                    )
                    workload.cost = round(record.get("rent_per_hour", 0) * MICRO)
            case "rejection":
                for workload in self._waiting(record):
                    self.book(workload, None)
                    self.queue.remove(workload)
                    self._end(workload, remember=record["reason"] != Rejected.QUEUE_FULL)
            case "wake":
                for workload in self._waiting(record):
                    workload.since_ms = workload.since_ms if workload.line else self.now_ms
                    self.queue.remove(workload)
                    self.queue.add(workload, self.now_ms)
            case "provision":
                self.provision(record)
            case "deprovision" if "stray" not in record:
                self.deprovision(self.hosts[record["host"]])
            case "unpark":
                self._add_manifest(self._unpark(record["name"]).amended(None))
            case "resume" if "host" in record:
                self.pause(record["host"], None)
            case "resume":
                self.set_aside(tuple(record["offer"]), None)
            case "drain" | "reprovision" | "undrain" | "boot_timeout":
                self.note_switch(record)
            case "late_report":
                self.latency_pool.append(record)
            case "materialize" | "prefetch" | "skip_prefetch" | "drop" | "delist":
                self.note_copy(record)
            case "recommendation":
                self.recommendations[record["id"]] = record
            case "outlook" | "alignment":
                setattr(self, record["type"], record)
            case "signed":
                self.signed.apply(record)
            case "holds":
                self.holds = record["holds"]
