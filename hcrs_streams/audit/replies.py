"""What agents, operators and plugins would have said to another history.

Their recorded events name allocations, instances and recommendations by a count of decisions, so in another
history the same name is another thing. A report is repeated only about a decision that both histories made
alike. Any other decision is taken to go well.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Hashable

import orjson

from hcrs_streams.engine.inventory import offer_key
from hcrs_streams.engine.parked import Parked
from hcrs_streams.engine.roster import replica_key
from hcrs_streams.engine.state import State
from hcrs_streams.events.adaptation import OsBalance
from hcrs_streams.events.codec import MODELS, Input, Json, validate
from hcrs_streams.events.reasons import Waits
from hcrs_streams.policy import checks
from hcrs_streams.policy.hosts import REGION

_NO_RECOMMENDATION = "r-none"


def altered(given: Input, **fields: object) -> Input:
    return validate(orjson.loads(given.raw) | fields, MODELS)


def consent(state: State, parked: Parked, said: Input | None = None) -> Input:
    """The answer of the plugins that are asked now. One that has `said` nothing allows it."""
    manifest, before = parked.given.event, orjson.loads(said.raw) if said else {}
    known = {verdict["plugin"]: verdict for verdict in before.get("verdicts", ())}
    names = (plugin.name for plugin in checks.validators(state.world, manifest.spec))
    asked = {name: known.get(name, {"plugin": name, "allow": True}) for name in names}
    # A policy of this very round may ask others.
    verdicts = [*({name: v for name, v in known.items() if v["allow"]} | asked).values()]
    about = {"tenant": manifest.tenant, "id": manifest.id, "fingerprint": manifest.fingerprint}
    return validate({"type": "validation", **about, **before, "verdicts": verdicts}, MODELS)


def _serving(state: State, requests: Input) -> dict[str, str]:
    """The region of each allocation of the workload."""
    members = state.members(f"{requests.event.tenant}/{requests.event.workload}")
    return {w.allocation: w.site[REGION] for w in members if w.allocation and w.site}


def _topic(state: State, advice: Json) -> Hashable:
    """What a recommendation proposes, with workloads in place of their allocations."""
    words = advice["subject"].split()
    return advice["action"], *(w.key if (w := state.allocated(word)) else word for word in words)


class _Decided:
    """A history's decisions, each known by a mark that does not depend on how many came before it."""

    def __init__(self) -> None:
        self.marks: dict[str, Hashable] = {}
        self.names: dict[Hashable, str] = {}
        self.topics: dict[str, Hashable] = {}
        self._rented: Counter[Hashable] = Counter()

    def decision(self, state: State, decision: Json) -> Hashable:
        """Comes before it is applied. Returns its mark, if it awaits a reply."""
        kind, mark = decision["type"], tuple[Hashable, ...]()
        if kind == "provision":
            self._rented[alike := (state.now_ms, offer_key(decision))] += 1
            name, mark = decision["host"], (*alike, self._rented[alike])
        elif kind == "allocation":
            place = self.marks.get(decision["host"], decision["host"])
            name, mark = decision["id"], (state.now_ms, state.workload_of(decision).key, place)
        elif kind == "reprovision":
            name, mark = "", (state.now_ms, decision["host"], decision["os"], kind)
        elif kind == "pending" and decision["reason"] == Waits.VALIDATION:
            name, mark = "", (state.now_ms, decision["tenant"], decision["workload"], kind)
        elif kind == "recommendation":
            self.topics[decision["id"]] = _topic(state, decision)
        if mark:
            self.marks[name], self.names[mark] = mark, name
        return mark


class Heard(_Decided):
    """The recorded history. Inputs are known by their numbers."""

    def __init__(self) -> None:
        super().__init__()
        # The replica that each exit has completed.
        self.exits: dict[int, tuple[str, int | None]] = {}
        # Where the requests of each report were served.
        self.served_by: dict[int, dict[str, str]] = {}
        self.ignored: set[int] = set()
        # The work of which an agent has told.
        self.started: set[str] = set()

    def note(self, state: State, number: int, given: Input, is_ignored: bool) -> str | None:
        """Comes before it is applied. Returns the replica that it completes."""
        if is_ignored:
            self.ignored.add(number)
        elif given.type == "requests":
            self.served_by[number] = _serving(state, given)
        elif given.type == "execution" and (workload := state.allocated(given.key)):
            if given.event.state == "started":
                self.started.add(workload.name)
            elif given.event.state == "exited" and not (workload.twin and given.event.exit_code):
                self.exits[number] = (workload.name, workload.replica)
                return replica_key(*self.exits[number])
        return None


class Replies:
    """To the other history."""

    def __init__(self, heard: Heard) -> None:
        self._heard, self._decided, self._order = heard, _Decided(), itertools.count()
        self._due: list[tuple[int, int, Input]] = []
        # Consents that count only once a dataset is declared.
        self._early: dict[str, Input] = {}

    def decision(self, state: State, decision: Json) -> None:
        """Comes before it is applied."""
        if not (mark := self._decided.decision(state, decision)) or mark in self._heard.names:
            return
        kind, due_ms = decision["type"], state.now_ms
        name = f"{decision.get('tenant')}/{decision.get('workload')}"
        if kind == "provision" and state.world.hears_instances:
            reply = validate({"type": "instance", "host": decision["host"], "state": "ready"})
        elif kind == "allocation" and (name in self._heard.started or state.workload_of(decision).started_ms):
            reply = validate({"type": "execution", "allocation": decision["id"], "state": "started"})
        elif kind == "pending":
            reply = consent(state, state.parked[name])
            if checks.lacks_dataset(state.world, state.parked[name].given.event.spec):
                self._early[name] = reply
        elif kind == "reprovision":
            rules, node = state.world.policy.os_balance, orjson.loads(state.hosts[decision["host"]].raw)
            reply = validate(node | {"os": decision["os"], "manager": None})
            due_ms += rules.boot_time if rules else OsBalance.model_fields["boot_time"].default
        else:
            return
        heapq.heappush(self._due, (due_ms, next(self._order), reply))

    def next_ms(self) -> int | None:
        return self._due[0][0] if self._due else None

    def take(self, now_ms: int) -> list[Input]:
        taken = []
        while self._due and self._due[0][0] <= now_ms:
            taken.append(heapq.heappop(self._due)[2])
        return taken

    def translated(self, state: State, number: int, given: Input) -> Input | None:
        """A recorded input as this history would have had it, if at all."""
        if given.type == "dataset":
            for name in filter(self._early.__contains__, state.parked_readers(given.event)):
                heapq.heappush(self._due, (state.now_ms, next(self._order), self._early.pop(name)))
        heard, event = self._heard, given.event
        match given.type:
            case "execution" if number in heard.exits:
                return _exit(state, self._same(given.key), *heard.exits[number])
            case "execution" | "instance" if number in heard.ignored and event.state != "ready":
                return None  # It told of the end that the scheduler had ordered.
            case "execution":
                return self._renamed(given, "allocation")
            case "instance" | "heartbeat" | "silence":
                return self._renamed(given, "host")
            case "requests":
                was, now = heard.served_by.get(number, {}), _serving(state, given)
                is_same = any(state.allocated(self._same(name) or "") for name in was)
                return given if is_same or set(was.values()) == set(now.values()) else None
            case "validation" if parked := state.parked.get(f"{event.tenant}/{event.id}"):
                return None if number in heard.ignored else consent(state, parked, given)
            case "approve":
                return altered(given, id=self._approved(state, number, event.id))
        return given

    def _same(self, name: str) -> str | None:
        """This history's name for it. Nodes, and what a first snapshot holds, have the same names in both."""
        if name in self._heard.marks:
            return self._decided.names.get(self._heard.marks[name])
        return None if name in self._decided.marks else name

    def _renamed(self, given: Input, field: str) -> Input | None:
        name = self._same(given.key)
        return given if name == given.key else altered(given, **{field: name}) if name else None

    def _approved(self, state: State, number: int, name: str) -> str:
        topic, topics = self._heard.topics.get(name), self._decided.topics
        if number in self._heard.ignored:
            return _NO_RECOMMENDATION
        if name in state.recommendations and topics.get(name) == topic:
            return name
        alike = (each for each in state.recommendations if topic and topics.get(each) == topic)
        return next(alike, _NO_RECOMMENDATION)


def _exit(state: State, same: str | None, name: str, replica: int | None) -> Input | None:
    workload = state.allocated(same or "") or state.workloads.get(replica_key(name, replica))
    if workload and workload.host:
        return validate({"type": "execution", "allocation": workload.allocation, "state": "exited"})
    if workload and replica is None:
        return validate({"type": "complete", "tenant": workload.spec.tenant, "id": workload.id})
    return None
