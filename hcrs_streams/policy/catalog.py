"""A dataset in a tenant's catalog, as the rules see it."""

from dataclasses import dataclass
from typing import NamedTuple

import orjson

from hcrs_streams.events.codec import Input, Spec, spec_of
from hcrs_streams.events.datasets import Dataset

# The tier of a dataset that has no copy.
SOURCE = "source"


class Copy(NamedTuple):
    region: str
    tier: str
    version: str


def spec_of_dataset(dataset: Dataset) -> Spec:
    """The class of the least work that holds this data. A copy may lie wherever that may run."""
    terms = {"tenant": dataset.tenant, "classifications": dataset.classifications}
    place = {"resources": {"cpu": "1m", "memory": "1Mi"}, "data": {"region": dataset.region}}
    return spec_of(orjson.dumps(terms | place))


@dataclass(slots=True, eq=False)
class Listing:
    given: Input
    spec: Spec
    expires_ms: int | None
    copy: Copy | None = None
    prefetch_ms: int | None = None
    # Micro-dollars an hour for its copy as it was last declared: in all, and for keeping it alone.
    cost: int = 0
    keeping: int = 0
    # The end of its copy's minimum stay.
    paid_until_ms: int = 0

    def owed(self, now_ms: int) -> int:
        """For the rest of that stay, as a rate times milliseconds."""
        return self.keeping * max(0, self.paid_until_ms - now_ms)

    @property
    def dataset(self) -> Dataset:
        event: Dataset = self.given.event
        return event

    @property
    def name(self) -> str:
        return f"{self.dataset.tenant}/{self.dataset.id}"

    @property
    def region(self) -> str:
        """Where work reads it."""
        return self.copy.region if self.copy else self.dataset.region
