"""Asks the policy's guardrails about work, and passes their verdicts to the engine as events."""

from collections.abc import Container, Sequence
from typing import Any

from hcrs_streams.engine.state import State
from hcrs_streams.events.codec import MODELS, Input, Spec, Submission, validate
from hcrs_streams.events.policy import Policy
from hcrs_streams.policy.catalog import spec_of_dataset
from hcrs_streams.policy.checks import judged_as
from hcrs_streams.policy.guardrails import Guardrails
from hcrs_streams.policy.hosts import Workload

Work = Sequence[Submission | Workload]


def _verdict(**fields: Any) -> Input:
    return validate({"type": "verdict", **fields}, MODELS)


def _submission(state: State, given: Input) -> Submission | None:
    """The work that an event brings in. Plugins may have changed it, so it is judged again after them."""
    if given.type == "validation" and (parked := state.parked.get(f"{given.event.tenant}/{given.event.id}")):
        return parked.amended(given)
    return given.event if given.type == "manifest" else None


class Judge:
    def __init__(self) -> None:
        self._policy: Policy | None = None
        self._rules: Guardrails | None = None

    def _adopt(self, policy: Policy) -> None:
        if policy is not self._policy:
            self._policy, self._rules = policy, Guardrails(policy) if policy.guardrails else None

    def annotate(self, state: State, inputs: Sequence[Input]) -> Sequence[Input]:
        """The inputs, each after the verdicts that it needs."""
        self._adopt(state.world.policy)
        if not self._rules and not any(given.type in ("policy", "verdict") for given in inputs):
            return inputs
        out: list[Input] = []
        arrived: list[Submission] = []
        listed: list[Spec] = []
        regions = set(state.world.regions_seen)
        # The classes on which the engine will hold a verdict when it reaches the next input.
        stored: Container[str] = () if state.has_too_many_verdicts else state.world.open_regions
        added: set[str] = set()
        for given in inputs:
            fresh: Spec | None = None
            is_new_region = given.type in ("node", "offer", "storage") and given.event.region not in regions
            if is_new_region:
                regions.add(given.event.region)
            if is_policy := given.type == "policy":
                self._adopt(given.event)
            if is_policy or (is_new_region and self._rules):
                parked = (each.given.event for each in state.parked.values())
                live: Work = [*state.workloads.values(), *parked, *arrived]
                specs = [
                    *(each.spec for each in live),
                    *(d.spec for d in state.world.datasets.values()),
                    *listed,
                    *state.warm_classes.values(),
                ]
                stored, added = (), {spec.key for spec in specs}
                out += self._denials(live, staged=True) if is_policy else []
                out += self._classes(specs, regions, staged=is_policy)
            elif given.type == "dataset":
                listed.append(fresh := spec_of_dataset(given.event))
                # Its parked readers may need no plugin after all.
                readers = [each.given.event for each in state.parked_readers(given.event).values()]
                out += self._denials(readers, staged=False)
                out += self._classes(
                    [r.spec for r in readers if r.spec.key not in stored], regions, staged=False
                )
            elif work := _submission(state, given):
                arrived.append(work)
                fresh = work.spec
                out += self._denials([work], staged=False)
            if fresh and fresh.key not in stored and fresh.key not in added:
                added.add(fresh.key)
                out += self._classes([fresh], regions, staged=False)
            if given.type != "verdict":
                out.append(given)
        return out

    def _denials(self, work: Work, staged: bool) -> list[Input]:
        rules = self._rules
        denied = {judged_as(w): deny for w in work if rules and (deny := rules.deny(w.spec, w.run, w.labels))}
        return [_verdict(subject=subject, deny=deny, staged=staged) for subject, deny in denied.items()]

    def _classes(self, classes: list[Spec], regions: set[str], staged: bool) -> list[Input]:
        if not (rules := self._rules):
            return []
        specs = {spec.key: spec for spec in classes}
        return [
            _verdict(subject=key, regions=rules.regions(spec, regions), staged=staged)
            for key, spec in specs.items()
        ]
