"""Manifests that wait for the verdicts of plugins."""

from dataclasses import dataclass, replace

import orjson

from hcrs_streams.events.codec import Input, Submission, spec_of
from hcrs_streams.policy.hosts import NEVER_MS

_AMENDABLE = ("lease", "data")


@dataclass(slots=True, eq=False)
class Parked:
    given: Input
    since_ms: int

    @property
    def deadline_ms(self) -> int:
        """Not its latest start, as a plugin may shorten its lease."""
        timing = self.given.event.timing
        return NEVER_MS if not timing or timing.deadline is None else max(1, timing.deadline)

    @property
    def due_ms(self) -> int:
        timing = self.given.event.timing
        return max(self.since_ms, (timing and timing.not_before) or 0)

    @property
    def give_up_ms(self) -> int | None:
        """`max_wait: 0` is about room, so it allows the plugins their time."""
        max_wait = self.given.event.spec.terms.max_wait
        at_ms = min(self.deadline_ms, self.due_ms + max_wait if max_wait else NEVER_MS)
        return at_ms if at_ms < NEVER_MS else None

    def amended(self, validation: Input | None) -> Submission:
        """It keeps its fingerprint, by which the manifest is known if it is sent again."""
        manifest: Submission = self.given.event
        written = orjson.loads(validation.raw) if validation else {}
        if not (changes := {name: written[name] for name in _AMENDABLE if written.get(name) is not None}):
            return manifest
        return replace(manifest, spec=spec_of(orjson.dumps(orjson.loads(manifest.spec.raw) | changes)))
