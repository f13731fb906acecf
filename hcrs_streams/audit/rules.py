"""Replays a ledger and holds each decision against the hard rules, with the plain checker alone."""

from collections.abc import Iterator

from hcrs_streams.audit.require import require, require_stated
from hcrs_streams.audit.rules_consent import ConsentRules
from hcrs_streams.audit.rules_data import DATA_DECISIONS, DataRules
from hcrs_streams.engine import moves, snapshot
from hcrs_streams.engine.inventory import offer_key
from hcrs_streams.engine.service_levels import is_breaching
from hcrs_streams.events.codec import MODELS, Input, Json, recorded
from hcrs_streams.events.models import cell_of_instance, instance_name
from hcrs_streams.events.quantities import MICRO, format_time
from hcrs_streams.events.reasons import Cause, Released, Rule
from hcrs_streams.events.reports import Execution
from hcrs_streams.pipeline.recovery import BrokenRule, Replayer
from hcrs_streams.policy import checks, prices
from hcrs_streams.policy.catalog import Copy, spec_of_dataset
from hcrs_streams.policy.hosts import Host, Workload
from hcrs_streams.policy.switches import is_from_former_manager


class RuleAuditor(Replayer):
    def __init__(self, cell: int) -> None:
        super().__init__(cell)
        self.decisions = 0
        # The `renew` or `complete` that the decisions now answer.
        self._order: Input | None = None
        self._takeover, self._time = False, ""
        self._priced: list[tuple[Json, Workload, Host]] = []
        self._gangs: dict[str, Workload] = {}
        # Work that an event has ended or displaced, and that is yet to be released.
        self._displaced: dict[Workload, Released] = {}
        # The priorities of work that was preempted for an allocation that is yet to come.
        self._unanswered: list[int] = []
        self._rebooked: set[Host] = set()
        # The allocations whose handover was over when the round began.
        self._overdue: list[Workload] = []
        self._data, self._consent = DataRules(self.state), ConsentRules(self.state)

    def on_commit(self) -> None:
        self._end_round()

    def on_snapshot(self, opening: Json, rows: Iterator[snapshot.Row]) -> None:
        if not self.state.now_ms:
            super().on_snapshot(opening, rows)
            return
        loaded = snapshot.load(self.state.world.cell, rows)
        for ours, theirs in zip(snapshot.facts(self.state), snapshot.facts(loaded), strict=True):
            if ours != theirs:
                raise BrokenRule(f"its snapshot differs from the history before it, at {theirs[:200]!r}")

    def on_record(self, record: Json, line: bytes) -> None:
        kind, state = record["type"], self.state
        if self._priced and kind != "allocation":
            self._check_costs()
        if "seq" in record:
            state.apply(record, self._check(record))
            return
        self._order = None
        if kind == "manifest":
            state.apply_event(recorded(record, line))
        elif kind in MODELS:
            self._event(recorded(record, line))
        elif kind == "round":
            self._end_round()
            super().on_record(record, line)
            self._begin_round(record)
        else:
            self._check_note(kind, record)
            super().on_record(record, line)
            if kind == "delist":
                readers = state.hosts_reading(f"{record['tenant']}/{record['dataset']}")
                self._displaced |= checks.evictions(state.world, readers)

    def _event(self, given: Input) -> None:
        state, kind, event = self.state, given.type, given.event
        self._consent.event(given)
        self._data.has_new_rules |= kind in ("policy", "verdict")
        hosts = list(state.hosts.values()) if kind == "policy" else []
        if kind in ("renew", "complete"):
            self._order = given
        elif kind == "execution":
            self._displaced |= _ended_by(state.allocated(event.allocation), event)
        elif kind in ("node", "heartbeat"):
            if (host := state.hosts.get(given.key)) and is_from_former_manager(host, event):
                raise BrokenRule(f"a report of its former manager changes {host.name}")
        elif kind == "dataset":
            self._data.declared.add(name := f"{event.tenant}/{event.id}")
            former = state.world.datasets.get(name)
            if not former or former.spec.key != spec_of_dataset(event).key:
                # Its readers carry its tags.
                hosts = state.hosts_reading(name)
        state.apply_event(given)
        if kind in ("node", "heartbeat", "silence", "instance"):
            hosts = [state.hosts[given.key]]
        if hosts:
            self._displaced |= checks.evictions(state.world, hosts)
            self._rebooked.update(host for host in hosts if host.booked)

    def _check_note(self, kind: str, note: Json) -> None:
        state = self.state
        if kind in ("drain", "undrain", "boot_timeout"):
            self._consent.switch(note)
        elif kind == "unpark":
            self._consent.unpark(note["name"], set())
        elif kind == "delist":
            self._data.delist(note)
        elif kind == "resume":
            due_ms = (
                state.paused[note["host"]] if "host" in note else state.world.set_aside[(*note["offer"],)]
            )
            if due_ms > state.now_ms:
                raise BrokenRule("a host or an offer that has failed is used again too soon")

    def _begin_round(self, opening: Json) -> None:
        state = self.state
        self._takeover, self._time = opening.get("takeover", False), format_time(state.now_ms)
        self._data, self._consent = DataRules(state), ConsentRules(state)
        leaving = () if self._takeover else state.leaving.values()
        self._overdue = [old for old in leaving if moves.handover_end_ms(state, old) <= state.now_ms]

    def _check_costs(self) -> None:
        """Work that starts on a host together shares its price, so its cost is known only after the last."""
        for decision, workload, host in self._priced:
            cost = prices.hourly_cost(self.state.world, workload.spec, host, host.weight(host.used))
            require(not checks.over_ceiling(workload.spec, cost), decision, "breaks the rule cost_ceiling")
            require(
                cost / MICRO <= decision["cost_per_hour"],
                decision,
                "understates its cost, on which the rule budget rests",
            )
        self._priced = []

    def _end_round(self) -> None:
        state, world = self.state, self.state.world
        for workload, reason in self._displaced.items():
            raise BrokenRule(f"{workload.name} was left running, though it had to be released as {reason}")
        for _ in self._unanswered:
            raise BrokenRule("work was preempted, and nothing of higher priority took its place")
        self._check_costs()
        for name, workload in self._gangs.items():
            if len({bool(peer.host) for peer in workload.peers}) > 1:
                raise BrokenRule(f"only a part of the gang {name} runs")
        for host in self._rebooked:
            for workload in (w for w in host.booked.values() if not checks.keeps_promise(world, w, host)):
                raise BrokenRule(f"{host.name} cannot keep the reservation of {workload.name}")
        for old in (old for old in self._overdue if old.host):
            raise BrokenRule(f"{old.name} was left in two places after its handover")
        self._data.end_round(self._takeover)
        self._consent.end_round()
        self._gangs, self._rebooked = {}, set()
        for workload in () if self._takeover else state.lease_timers.due(state.now_ms):
            raise BrokenRule(f"{workload.name} was neither released nor renewed when that was due")

    def _check(self, decision: Json) -> Workload | None:
        """Returns the workload of an allocation or a release."""
        state, kind = self.state, decision["type"]
        self.decisions += 1
        if (decision["seq"], decision["cell"], decision["time"]) != (
            state.seq + 1,
            state.world.cell,
            self._time,
        ):
            require(False, decision, "is out of sequence")
        if kind in ("allocation", "release"):
            workload = state.workload_of(decision)
            (self._allocation if kind == "allocation" else self._release)(decision, workload)
            if workload.job and workload.spec.terms.gang:
                self._gangs[workload.name] = workload
            return workload
        if kind == "renewal":
            self._renewal(decision, state.workload_of(decision))
        elif kind == "pending" and decision["reason"] == Rule.RESERVED:
            rule = checks.booking_refusal(
                state.world, state.workload_of(decision), state.hosts[decision["host"]]
            )
            require(not rule, decision, f"reserves against the rule {rule}")
        elif kind == "provision":
            offer = state.world.offers[offer_key(decision)].event
            allowed = checks.may_rent(state.world, offer, decision.get("hybrid_benefit", False))
            require(allowed, decision, "rents more than the offer or the owned licences allow")
            self._consent.purchase(decision)
            require(
                decision["host"] == instance_name(decision["cell"], decision["seq"]),
                decision,
                "reuses a host's name",
            )
        elif kind == "deprovision":
            is_unused = (
                decision["host"] not in state.hosts and cell_of_instance(decision["host"]) == state.world.cell
                if "stray" in decision
                else decision["host"] in state.idle_instances
            )
            require(is_unused, decision, "gives back a host that is in use")
        elif kind == "reprovision":
            host = state.hosts[decision["host"]]
            is_drained = host.switch and not (host.switch.is_booting or host.work or host.booked)
            require(is_drained, decision, "boots a node that is not drained")
            truth = {"os": host.switch and host.switch.os, "from_os": host.machine.os}
            require_stated(decision, truth | {"cluster": host.cluster or None})
        elif kind == "recommendation":
            require_stated(decision, {"id": f"r-{decision['cell']}-{decision['seq']}"})
        elif kind in DATA_DECISIONS:
            self._data.decision(decision)
        return None

    def _allocation(self, decision: Json, workload: Workload) -> None:
        world, now_ms, spec = self.state.world, self.state.now_ms, workload.spec
        host, lease = self.state.hosts[decision["host"]], spec.lease_ms
        if is_move := "replaces" in decision or workload.host is not None:
            self._move(decision, workload, host)
        verdict = checks.inadmissible(world, workload)
        rule = (verdict and verdict[0]) or checks.placement_refusal(
            world, workload, host, decision["gpus"], now_ms
        )
        if spec.tenant in world.accounts or (not spec.is_simple and spec.terms.max_cost_per_hour is not None):
            cost = round(decision["cost_per_hour"] * MICRO)
            rule = rule or checks.cost_refusal(world, workload, host, cost, now_ms)
            charged = prices.budget_rate(world, workload, host, cost, now_ms) / MICRO
            if not rule and decision.get("budget_per_hour") != (
                charged if spec.tenant in world.accounts else None
            ):
                rule = Rule.BUDGET
            self._priced.append((decision, workload, host))
        if rule:
            require(False, decision, f"breaks the rule {rule}")
        self._grant(decision, workload, host, workload.expires_ms if is_move else lease and now_ms + lease)
        stated = (decision["id"], decision.get("run"), decision.get("priority", 0))
        truth = (f"a-{decision['cell']}-{decision['seq']}", workload.run, world.priority_of(spec))
        require(stated == truth, decision, "misstates its id, its priority or what to run")
        if decision.get("cluster") != (host.cluster or None):
            require(False, decision, "misstates its cluster")
        if "dataset" in decision or not spec.is_simple:
            listing = world.dataset_of(spec)
            copy = listing and (listing.copy or Copy(listing.region, "source", listing.dataset.version))
            read = {"id": listing.dataset.id, **copy._asdict()} if listing and copy else None
            require_stated(decision, {"dataset": read})
        if self._unanswered:
            require(
                max(self._unanswered) < truth[2], decision, "takes the place of work that it does not outrank"
            )
            self._unanswered = []

    def _move(self, decision: Json, workload: Workload, host: Host) -> None:
        now_ms, rules = self.state.now_ms, self.state.world.policy.rebalance
        is_running = workload.host and decision.get("replaces") == workload.allocation
        require(is_running, decision, "places a workload twice")
        may_move = checks.is_movable(workload) and host is not workload.host
        require(may_move, decision, "moves work that may not move")
        self._consent.move(decision)
        require(len(self.state.leaving) < rules.max_moving, decision, "exceeds max_moving")
        has_stayed = not workload.moved_ms or now_ms - workload.placed_ms >= rules.minimum_stay
        require(has_stayed, decision, "moves work again within minimum_stay")
        if Cause(decision["cause"]) is Cause.SLA:
            require(is_breaching(workload, now_ms), decision, "claims a latency breach that was not reported")
        else:
            require(not workload.is_pinned, decision, "undoes a move that was made for latency")

    def _grant(self, decision: Json, workload: Workload, host: Host, expires_ms: int | None) -> None:
        truth = self.state.grant(workload, host, decision["gpus"], expires_ms)
        if not truth.items() <= decision.items():
            require_stated(decision, truth)

    def _follows(self, kind: str, workload: Workload) -> bool:
        order = self._order
        return bool(
            order and order.type == kind and f"{order.event.tenant}/{order.event.id}" == workload.name
        )

    def _renewal(self, decision: Json, workload: Workload) -> None:
        world, now_ms, expires_ms = self.state.world, self.state.now_ms, workload.expires_ms
        holds = decision["allocation"] == workload.allocation and tuple(decision["gpus"]) == workload.gpus
        require(holds and workload.host, decision, "renews an allocation that is not live")
        assert workload.host
        if self._order and self._follows("renew", workload):
            expires_ms = now_ms + self._order.event.lease
            require(
                not checks.exceeds_module(world, workload.spec, expires_ms - now_ms),
                decision,
                "outlasts its module's lease",
            )
            require(
                checks.may_extend(world, [workload], now_ms, expires_ms), decision, "runs into a reservation"
            )
            require(
                checks.affords_extension(world, [workload], expires_ms), decision, "breaks the rule budget"
            )
        self._grant(decision, workload, workload.host, expires_ms)

    def _release(self, decision: Json, workload: Workload) -> None:
        require(
            decision["allocation"] == workload.allocation, decision, "releases an allocation that is not live"
        )
        reason, twin = decision["reason"], workload.twin
        if self._displaced.get(workload) == reason:
            del self._displaced[workload]
        elif not self._has_cause(workload, reason):
            require(False, decision, f"releases as {reason} without cause")
        if reason == Released.PREEMPTED:
            self._unanswered.append(workload.priority)
        if not workload.host or decision["host"] != workload.host.name:
            require(False, decision, "misstates its host")
        if twin or "replaced_by" in decision or "resumes" in decision:
            other = {"replaced_by" if workload.is_leaving else "resumes": twin and twin.allocation}
            require_stated(decision, {"replaced_by": None, "resumes": None} | other)

    def _has_cause(self, workload: Workload, reason: str) -> bool:
        """For a release that no report and no new policy has called for."""
        state, twin = self.state, workload.twin
        if workload.is_leaving:
            is_over = twin and any(
                self._has_cause(twin, end) for end in (Released.COMPLETED, Released.EXPIRED)
            )
            return reason == Released.MOVED and (is_over or moves.is_handed_over(state, workload))
        if reason == Released.COMPLETED:
            return self._follows("complete", workload) or workload.simulated_end_ms <= state.now_ms
        if reason == Released.EXPIRED:
            return workload.expires_ms is not None and workload.expires_ms <= state.now_ms
        if reason == Released.ABANDONED and twin:
            return moves.handover_end_ms(state, twin) <= state.now_ms and not moves.is_handed_over(
                state, twin
            )
        may_evict = checks.is_evictable(workload) and state.world.policy.queue.evict != "never"
        return reason == Released.PREEMPTED and may_evict


def _ended_by(workload: Workload | None, report: Execution) -> dict[Workload, Released]:
    """In a move, a failure ends only the copy that failed, and a clean exit ends both."""
    if not workload or report.state == "started":
        return {}
    if not (twin := workload.twin):
        if report.state == "exited":
            return {workload: Released.COMPLETED}
        return dict.fromkeys(checks.with_gang(workload), Released.REFUSED)
    old, new = (workload, twin) if workload.is_leaving else (twin, workload)
    if report.state == "refused" or report.exit_code:
        return {workload: Released.MOVED if workload is old else Released.ABANDONED}
    return {old: Released.MOVED, new: Released.COMPLETED}
