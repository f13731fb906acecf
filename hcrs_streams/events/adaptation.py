"""The parts of a policy that let the scheduler act on its own, and those that call on plugins."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from hcrs_streams.events import fields as f
from hcrs_streams.events import quantities as q
from hcrs_streams.events.fields import Model, refuse

MINUTE_MS = 60_000
BOOT_TIMEOUT_MS = 30 * MINUTE_MS
Period = Annotated[f.Duration, Field(ge=1000)]
Action = Annotated[Literal["moves", "purchases", "switches"], f.Choice]
Signal = Literal[
    "historical_use",
    "current_activity",
    "pending_workload",
    "network_environment",
    "environment_condition",
    "anticipated_workload",
    "submission_history",
]


class OsBalance(Model):
    """How the nodes that can boot both operating systems are shared between them."""

    windows: f.Millionths | None = Field(None, description="A fixed share of their CPUs, from 0 to 1")
    follow: dict[Signal, f.Weight] = Field(default_factory=dict, description="Or weights on these signals")
    every: Period = 5 * MINUTE_MS
    minimum_stay: f.Duration = q.HOUR_MS
    max_switching: Annotated[f.Count, f.Positive] = 4
    boot_time: f.Duration = 10 * MINUTE_MS
    boot_timeout: Period = BOOT_TIMEOUT_MS

    @model_validator(mode="after")
    def _one_proportion(self) -> Self:
        if (self.windows is None) != any(self.follow.values()):
            raise refuse("follow", "give either `windows`, a fixed share, or `follow` with a weight above 0")
        if self.boot_timeout <= self.boot_time:
            raise refuse("boot_timeout", "must be longer than boot_time")
        return self


class Rebalancing(Model):
    """When `movable` work is moved."""

    every: Period = MINUTE_MS
    max_moving: f.Count = Field(100, description="Workloads in handover at once; 0 moves nothing")
    minimum_stay: f.Duration = 2 * MINUTE_MS
    warm_up: f.Duration = Field(
        0, le=q.HOUR_MS, description="How long past the 60 s handover both copies must run"
    )
    start_timeout: Annotated[f.Duration, Field(ge=MINUTE_MS, le=q.HOUR_MS)] = 10 * MINUTE_MS
    min_saving_percent: f.Percent = 5_000


class ContextClass(Model):
    l99_us: Annotated[f.LatencyBoundUs, f.Positive] = Field(alias="l99_ms")


class Spot(Model):
    bandit: bool = Field(False, description="Let a bandit choose among pools of nearly one price")
    buffer: bool = Field(True, description="Keep owned room for the work that spot is expected to lose")


class Warm(Model):
    """Keep instances booted ahead of work."""

    boot_time: Period = 2 * MINUTE_MS


class Plugin(Model):
    """A webhook or an entry point, and the work that it is asked about."""

    name: f.Name
    hook: Literal["onPreSchedule", "onPostAllocate", "lease", "sharding"]
    url: Annotated[str, Field(max_length=2048)] | None = None
    entry_point: f.Name | None = None
    secret: f.Name | None = Field(None, description="The name of the secret that signs calls to `url`")
    tenants: f.SetOf[f.Tenant] | None = None
    classifications: f.SetOf[f.Folded] | None = None
    timeout: Annotated[f.Duration, f.Positive, Field(le=MINUTE_MS)] = 2000

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("expected an http or https address")
        if parts.username or parts.password:
            raise ValueError("must hold no credentials, since the ledger keeps it; use `secret`")
        return url

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if (self.url is None) == (self.entry_point is None):
            raise refuse("url", "give either `url` or `entry_point`")
        return self

    def covers(self, tenant: str, tags: tuple[str, ...]) -> bool:
        """`tags` are in lower case, and include those that the policy adds for the tenant."""
        return (self.tenants is None or tenant in self.tenants) and (
            self.classifications is None or not set(self.classifications).isdisjoint(tags)
        )
