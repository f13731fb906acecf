"""A dry run: the real engine on a copy of the state, with nothing committed."""

from collections import deque
from collections.abc import Container

from hcrs_streams.audit.explain import ANSWERS, explain_round
from hcrs_streams.audit.replies import consent
from hcrs_streams.engine.state import State
from hcrs_streams.events.codec import Input, Json, Spec
from hcrs_streams.events.reasons import Waits
from hcrs_streams.pipeline.batch import rounds
from hcrs_streams.pipeline.decider import Decider
from hcrs_streams.policy import checks


def plan(state: State, events: deque[Input]) -> list[Json]:
    """The first answers to each manifest among the events, explained. `state` is used up.

    No plugin is called: each is taken to allow the manifest as it is.
    """
    decider, found = Decider(state), []
    specs: dict[str, Spec] = {}
    for now_ms, inputs in rounds(events, state.now_ms):
        answered: set[str] = set()
        decider.decide(now_ms, [])
        decider.take_records()
        specs |= {f"{e.event.tenant}/{e.event.id}": e.event.spec for e in inputs if e.type == "manifest"}
        decider.decide(now_ms, inputs)
        answers = explain_round(state, decider.take_records(), specs)
        ready = (
            n
            for n, spec in specs.items()
            if n in state.parked and not checks.lacks_dataset(state.world, spec)
        )
        if parked := {name: consent(state, state.parked[name]) for name in ready}:
            decider.decide(now_ms, list(parked.values()))
            answers = [a for a in answers if not _waits_for_plugins(a["decision"], parked)]
            answers += explain_round(state, decider.take_records(), specs)
        for answer in answers:
            decision = answer["decision"]
            name = f"{decision['tenant']}/{decision['workload']}"
            if decision["type"] in (*ANSWERS, "refusal", "duplicate") and "replaces" not in decision:
                if name in parked:
                    answer["unasked_plugins"] = [verdict.plugin for verdict in parked[name].event.verdicts]
                found.append(answer)
                answered.add(name)
        specs = {name: spec for name, spec in specs.items() if name not in answered}
    return found


def _waits_for_plugins(decision: Json, names: Container[str]) -> bool:
    return (
        decision.get("reason") == Waits.VALIDATION and f"{decision['tenant']}/{decision['workload']}" in names
    )
