"""One round's record: its events and decisions, in the order in which they changed the state."""

from hcrs_streams.engine.lines import URGENT
from hcrs_streams.engine.state import State
from hcrs_streams.events.codec import Input, Json
from hcrs_streams.events.decisions import TOPIC_OF_DECISION
from hcrs_streams.events.quantities import format_time
from hcrs_streams.events.reasons import Released
from hcrs_streams.policy.hosts import Host, Workload

# An event as its JSON, or anything else as a dictionary.
Record = bytes | Json


class Round:
    def __init__(self, state: State, now_ms: int) -> None:
        state.advance(now_ms)
        self.state = state
        self.now_ms = now_ms
        self.time = format_time(now_ms)
        self.records: list[Record] = []
        # What decides which waiting work is worth another try.
        self.arrived: list[Workload] = []
        self.roomier: dict[str, Host] = {}
        self.freed_tenants: set[str] = set()
        self.retry_all = False
        self.fleet_changed = self.has_new_policy = False
        # What decides which datasets and workloads are looked at again.
        self.tiers_changed = False
        self.has_interruptions = False
        self.vacated: dict[Host, None] = {}
        self.breaching: dict[Workload, None] = {}
        self.released: set[Workload] = set()

    @property
    def has_changes(self) -> bool:
        return bool(self.arrived or self.roomier or self.freed_tenants or self.retry_all)

    def has_reached(self, period_ms: int) -> bool:
        """Whether this is the first round at a multiple of the period, for which the engine sets a timer."""
        return self.now_ms % period_ms == 0 and self.now_ms > self.state.before_ms

    def alert(self, reason: str, message: str, **subject: str) -> None:
        stamp = {"type": "alert", "time": self.time, "cell": self.state.world.cell}
        self.note({**stamp, "reason": reason, "message": message, **subject})

    def _try_again(self, line: str | None) -> None:
        if line and line in self.state.queue:
            self.arrived.append(self.state.queue.head(line))

    def forget_changes(self) -> None:
        self.arrived, self.roomier, self.freed_tenants = [], {}, set()
        self.retry_all = self.fleet_changed = False

    @property
    def decisions(self) -> list[Json]:
        return [r for r in self.records if isinstance(r, dict) and r["type"] in TOPIC_OF_DECISION]

    def accept(self, given: Input) -> None:
        self.records.append(given.raw)
        self.state.apply_event(given)

    def ignore(self, given: Input) -> None:
        """Record an event that changes nothing, in a form that replay does not apply."""
        self.records.append(b'{"type":"ignored","event":%s}' % given.raw)

    def note(self, record: Json) -> None:
        self.records.append(record)
        self.state.apply(record)

    def decide(
        self, kind: str, fields: Json, request_id: str | None = None, workload: Workload | None = None
    ) -> None:
        state = self.state
        decision = {"type": kind, "time": self.time, "cell": state.world.cell, "seq": state.seq + 1, **fields}
        if request_id:
            decision["request_id"] = request_id
        self.records.append(decision)
        state.apply(decision, workload)

    def status(
        self,
        kind: str,
        workload: Workload,
        reason: str,
        message: str,
        more: Json | None = None,
        request_id: str | None = None,
    ) -> None:
        """About all the waiting replicas of the workload, unless `more` names one."""
        fields = {
            "tenant": workload.spec.tenant,
            "workload": workload.id,
            "reason": str(reason),
            "message": message,
        }
        line, booked = workload.line, [peer.booked for peer in workload.peers] if workload.booked else []
        self.decide(kind, fields | (more or {}), request_id or workload.request_id)
        self.roomier |= {host.name: host for host in booked if host}
        if booked or (kind == "rejection" and workload.reason):
            # Quota may have been counted or kept for it, and the next in its line may wait for another reason.
            self.freed_tenants.add(workload.spec.tenant)
            self._try_again(line)

    def renew(self, workload: Workload, expires_ms: int | None, request_id: str | None = None) -> None:
        host = workload.host
        assert host
        fields = self.state.grant(workload, host, list(workload.gpus), expires_ms)
        self.decide("renewal", {"allocation": workload.allocation, **fields}, request_id)
        self.roomier[host.name] = host
        if workload.twin and (former := workload.twin.host):
            self.roomier[former.name] = former

    def release(
        self, workload: Workload, reason: Released, request_id: str | None = None, more: Json | None = None
    ) -> None:
        """In a move, work that ends leaves both places, and work that loses the new one stays in the old."""
        if workload.twin and not workload.is_leaving and reason in (Released.COMPLETED, Released.EXPIRED):
            self.release(workload.twin, Released.MOVED)
        host, tenant, twin = workload.host, workload.spec.tenant, workload.twin
        assert host
        fields: Json = {
            "allocation": workload.allocation,
            "tenant": tenant,
            "workload": workload.id,
            "host": host.name,
        }
        if workload.replica is not None:
            fields["replica"] = workload.replica
        if twin:
            fields["replaced_by" if workload.is_leaving else "resumes"] = twin.allocation
        self.decide("release", {**fields, "reason": str(reason), **(more or {})}, request_id, workload)
        if workload.is_leaving:
            self.vacated[host] = None
            if twin and twin.host:
                # It could not be evicted from its new host while it moved.
                self.roomier[twin.host.name] = twin.host
        if twin and not workload.is_leaving:
            self.renew(workload, workload.expires_ms)
        self.roomier[host.name] = host
        self.freed_tenants.add(tenant)
        self.retry_all |= self.state.world.uses_site_resource(workload.spec)
        self.released.add(workload)
        if workload.replica is not None and workload.spec.terms.spread:
            for ending in ("", URGENT):
                self._try_again(workload.spec.key + workload.name + ending)
