"""What the scheduler answers. Decisions are plain dictionaries; these types give their schemas."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

TOPIC_OF_DECISION = {
    "allocation": "scheduler.allocations",
    "renewal": "scheduler.allocations",
    "release": "scheduler.releases",
    "pending": "scheduler.status",
    "rejection": "scheduler.status",
    "refusal": "scheduler.status",
    "duplicate": "scheduler.status",
    "provision": "scheduler.provisioning",
    "deprovision": "scheduler.provisioning",
    "reprovision": "scheduler.provisioning",
    "recommendation": "scheduler.status",
    **dict.fromkeys(["materialize", "prefetch", "invalidate", "drop"], "scheduler.data"),
}
WITH_TOKEN = frozenset({"allocation", "renewal"})


class Decision(TypedDict):
    time: str
    cell: int
    seq: int
    request_id: NotRequired[str]
    replica: NotRequired[int]
    recommendation: NotRequired[str]


class Grant(Decision):
    tenant: str
    workload: str
    host: str
    region: str
    resources: dict[str, int | float | str | dict[str, int]]
    gpus: list[int]
    expires: str | None
    classifications: list[str]
    policy_version: str
    token: str


class Allocation(Grant):
    """A workload has a place."""

    type: Literal["allocation"]
    id: str
    cost_per_hour: float
    run: NotRequired[dict[str, Any]]
    cluster: NotRequired[str]
    budget_per_hour: NotRequired[float]
    priority: NotRequired[int]
    flags: NotRequired[list[str]]
    replaces: NotRequired[str]
    cause: NotRequired[str]
    dataset: NotRequired[dict[str, str]]


class Renewal(Grant):
    """A new token, after a `renew` or before the last token runs out."""

    type: Literal["renewal"]
    allocation: str


class Release(Decision):
    """An allocation has ended."""

    type: Literal["release"]
    allocation: str
    tenant: str
    workload: str
    host: str
    reason: str
    exit_code: NotRequired[int]
    replaced_by: NotRequired[str]
    resumes: NotRequired[str]


class Status(Decision):
    """A workload waits or is turned away, or an event changed nothing. One about a node names `host`."""

    type: Literal["pending", "rejection", "refusal", "duplicate"]
    tenant: NotRequired[str]
    workload: NotRequired[str]
    host: NotRequired[str]
    dataset: NotRequired[str]
    reason: str
    message: str
    position: NotRequired[int]
    estimated_start: NotRequired[str]
    rent_per_hour: NotRequired[float]


class Provision(Decision):
    """Rent an instance."""

    type: Literal["provision"]
    host: str
    region: str
    zone: str | None
    instance_type: str
    purchase: str
    os: str
    price_per_hour: float
    hybrid_benefit: NotRequired[bool]


class Deprovision(Decision):
    """Give an instance back."""

    type: Literal["deprovision"]
    host: str
    stray: NotRequired[bool]


class Reprovision(Decision):
    """Boot a drained node into another operating system."""

    type: Literal["reprovision"]
    host: str
    os: str
    from_os: str
    cluster: NotRequired[str]


class Recommendation(Decision):
    """An action that waits for an `approve` event with this `id`, until it `expires`."""

    type: Literal["recommendation"]
    id: str
    action: Literal["moves", "purchases", "switches"]
    subject: str
    message: str
    saving_per_hour: float
    count: NotRequired[int]
    cost_per_hour: NotRequired[float]
    expires: str
    tenant: NotRequired[str]


class DataDecision(Decision):
    """Make a copy of a dataset, warm it ahead of a peak, forget what is cached of an older version, or drop it."""

    type: Literal["materialize", "prefetch", "invalidate", "drop"]
    tenant: str
    dataset: str
    version: str
    region: str
    tier: str
    source: str
    size: int
    classifications: list[str]
    cost_per_hour: NotRequired[float]
    reason: NotRequired[str]


DECISION_TYPES: dict[str, Any] = {
    "allocation": Allocation,
    "renewal": Renewal,
    "release": Release,
    **dict.fromkeys(["pending", "rejection", "refusal", "duplicate"], Status),
    "provision": Provision,
    "deprovision": Deprovision,
    "reprovision": Reprovision,
    "recommendation": Recommendation,
    **dict.fromkeys(["materialize", "prefetch", "invalidate", "drop"], DataDecision),
}


def key_of(decision: dict[str, Any]) -> str:
    """The Kafka key: `tenant/workload`, `tenant/dataset`, or the host's name."""
    if "workload" in decision:
        return f"{decision['tenant']}/{decision['workload']}"
    if "dataset" in decision:
        return f"{decision['tenant']}/{decision['dataset']}"
    return str(decision.get("host", ""))
