"""What tenants ask for: manifests, completions and renewals."""

from hcrs_streams.engine import bookings
from hcrs_streams.engine.parked import Parked
from hcrs_streams.engine.placement import Placer
from hcrs_streams.engine.round import Round
from hcrs_streams.events.codec import Input
from hcrs_streams.events.quantities import format_time
from hcrs_streams.events.reasons import Rejected, Released, Unchanged, Waits
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import Workload


class Orders:
    def __init__(self, round_: Round, placer: Placer) -> None:
        self.round, self.state, self.placer = round_, round_.state, placer

    def _unchanged(self, given: Input, kind: str, reason: Unchanged, message: str) -> None:
        self.round.ignore(given)
        self.answer(given, kind, reason, message)

    def manifest(self, given: Input) -> None:
        state, manifest = self.state, given.event
        name = f"{manifest.spec.tenant}/{manifest.id}"
        if name in state.workloads or name in state.jobs or name in state.parked:
            live = next(iter(state.members(name)), None)
            if (live or state.parked[name].given.event).fingerprint == manifest.fingerprint:
                message = f"is running as {live.allocation}" if live and live.host else "is waiting"
                self._unchanged(given, "duplicate", Unchanged.ALREADY_SEEN, f"this workload {message}")
            else:
                message = "a different manifest is live under this id; complete it first, or use another id"
                self._unchanged(given, "refusal", Unchanged.ID_IN_USE, message)
        elif name in state.ended and state.ended[name][0] == manifest.fingerprint:
            message = "this workload has ended; to run it again, use another id"
            self._unchanged(given, "duplicate", Unchanged.ALREADY_ENDED, message)
        else:
            self.round.accept(given)
            if name not in state.parked:
                self.admit(state.workloads.get(name) or state.members(name)[0])
            else:
                self._answer_parked(state.parked[name])

    def _answer_parked(self, parked: Parked) -> None:
        world, given, spec = self.state.world, parked.given, parked.given.event.spec
        is_early = checks.lacks_dataset(world, spec)
        if self.state.parked_by_tenant[spec.tenant] > world.tenant(spec.tenant).max_pending:
            full = "the tenant has max_pending workloads that wait for plugins; send it again later"
            self.answer(given, "rejection", Rejected.QUEUE_FULL, full)
        elif is_early and spec.terms.max_wait == 0 and parked.due_ms <= self.round.now_ms:
            self.give_up(parked)
        else:
            names = ", ".join(plugin.name for plugin in checks.validators(world, spec))
            message = f"waits for {'its dataset and then ' * is_early}the plugins {names}"
            self.answer(given, "pending", Waits.VALIDATION, message[:300])

    def give_up(self, parked: Parked) -> None:
        is_early = checks.lacks_dataset(self.state.world, parked.given.event.spec)
        what = "its dataset was not declared" if is_early else "no plugin answered"
        if parked.deadline_ms <= self.round.now_ms:
            self.answer(parked.given, "rejection", Rejected.DEADLINE, f"{what} by its deadline")
        else:
            self.answer(parked.given, "rejection", Rejected.MAX_WAIT, f"{what} within max_wait")

    def answer(self, given: Input, kind: str, reason: str, message: str) -> None:
        event = given.event
        fields = {"tenant": event.tenant, "workload": event.id, "reason": str(reason), "message": message}
        self.round.decide(kind, fields, event.request_id)

    def validation(self, given: Input) -> None:
        """One that is late, or lacks a plugin of the present policy, counts for nothing."""
        state, answer = self.state, given.event
        parked = state.parked.get(name := f"{answer.tenant}/{answer.id}")
        denials = [f"{v.plugin}: {v.message or 'denied'}" for v in answer.verdicts if not v.allow]
        asked = (
            {plugin.name for plugin in checks.validators(state.world, parked.given.event.spec)}
            if parked
            else set()
        )
        is_whole = denials or asked <= {verdict.plugin for verdict in answer.verdicts}
        is_early = parked and checks.lacks_dataset(state.world, parked.given.event.spec)
        if is_early or not (parked and is_whole and parked.given.event.fingerprint == answer.fingerprint):
            self.round.ignore(given)
            return
        self.round.accept(given)
        if denials:
            self.answer(parked.given, "rejection", Rejected.VALIDATION, "; ".join(denials)[:1000])
        else:
            self.admit(state.members(name)[0])

    def unpark_uncovered(self) -> None:
        """After a new policy or dataset, which may leave them without plugins."""
        for name, parked in list(self.state.parked.items()):
            if not checks.validators(self.state.world, parked.given.event.spec):
                self.round.note({"type": "unpark", "name": name})
                self.admit(self.state.members(name)[0])

    def admit(self, workload: Workload) -> None:
        """Take in work that has arrived, woken or been evicted."""
        round_ = self.round
        if workload.line is None and workload.wake_ms is None:
            return  # It has started, or has been turned away with another replica.
        if verdict := checks.inadmissible(self.state.world, workload):
            round_.status("rejection", workload, *verdict)
        elif (
            workload.timing
            and (latest_ms := workload.latest_start_ms) is not None
            and latest_ms < max(round_.now_ms, workload.timing.not_before or 0)
        ):
            message = (
                f"it had to start by {format_time(max(0, latest_ms))} for its lease to end by its deadline"
            )
            round_.status("rejection", workload, Rejected.DEADLINE, message)
        elif workload.line:
            round_.arrived.append(workload)
        else:
            bookings.answer_early_work(round_, workload)

    def order(self, given: Input) -> None:
        name = f"{given.event.tenant}/{given.event.id}"
        if given.type == "renew" and any(not w.host and not w.reason for w in self.state.members(name)):
            # Whether a renewal shares a round with its manifest is chance, and must not change its answer.
            self.placer.place(self.round)
        if members := self.state.members(name):
            (self._complete if given.type == "complete" else self._renew)(given, members)
        elif name in self.state.parked and given.type == "complete":
            self.round.accept(given)
            self.answer(given, "rejection", Rejected.WITHDRAWN, "was withdrawn while it waited")
        elif name in self.state.parked:
            self._unchanged(given, "refusal", Unchanged.NOT_RUNNING, "a waiting workload has no lease")
        elif name in self.state.ended:
            kind = "duplicate" if given.type == "complete" else "refusal"
            self._unchanged(given, kind, Unchanged.ALREADY_ENDED, "this workload has ended")
        else:
            self._unchanged(given, "refusal", Unchanged.UNKNOWN_WORKLOAD, "there is no such workload")

    def _complete(self, given: Input, members: list[Workload]) -> None:
        round_, request_id = self.round, given.event.request_id
        waiting = [workload for workload in members if not workload.host]
        round_.accept(given)
        for workload in members:
            if workload.host:
                round_.release(workload, Released.COMPLETED, request_id)
        if waiting:
            round_.status(
                "rejection", waiting[0], Rejected.WITHDRAWN, "was withdrawn while it waited", None, request_id
            )

    def _renew(self, given: Input, members: list[Workload]) -> None:
        world, order, running = self.state.world, given.event, [w for w in members if w.host]
        now_ms, end_ms = self.round.now_ms, self.round.now_ms + order.lease
        if order.request_id in members[0].renewals:
            self._unchanged(given, "duplicate", Unchanged.ALREADY_SEEN, "this renewal has been applied")
        elif not running:
            self._unchanged(given, "refusal", Unchanged.NOT_RUNNING, "a waiting workload has no lease")
        elif checks.exceeds_module(world, running[0].spec, order.lease):
            self._unchanged(
                given, "refusal", Unchanged.LEASE_MODULE, "that is longer than the lease that a plugin chose"
            )
        elif not checks.may_extend(world, running, now_ms, end_ms):
            self._unchanged(
                given, "refusal", Unchanged.HELD, "that lease would run into a reservation of its host"
            )
        elif not checks.affords_extension(world, running, end_ms):
            self._unchanged(
                given, "refusal", Unchanged.BUDGET, "that lease would take the tenant over its budget"
            )
        else:
            self.round.accept(given)
            self.round.freed_tenants.add(order.tenant)
            for workload in running:
                self.round.renew(workload, end_ms, order.request_id)
