"""The decisions that concern datasets, from Kafka or from a file."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from typing import Literal

import orjson
from pydantic import BaseModel, Field

from hcrs_streams.agents.client import Partition, Reader
from hcrs_streams.agents.connection import Connection
from hcrs_streams.agents.records import SOURCE
from hcrs_streams.agents.topics import count_cells
from hcrs_streams.errors import BadInput
from hcrs_streams.events import fields as f
from hcrs_streams.events.codec import MODELS, InvalidEvent, build
from hcrs_streams.events.decisions import TOPIC_OF_DECISION
from hcrs_streams.events.files import json_values, reading
from hcrs_streams.sidecar.data.adapter import Copy
from hcrs_streams.tables.chunk import Record

log = logging.getLogger(__name__)
POLL_S = 0.25


class Change(BaseModel):
    type: Literal["materialize", "prefetch", "invalidate", "drop"]
    time: f.Time
    seq: f.Count
    tenant: f.Tenant
    dataset: f.Id
    version: f.Version
    region: f.Region
    tier: f.Folded
    source: f.Region
    classifications: tuple[f.Folded, ...] = ()
    reason: f.Name | None = None

    @property
    def copied(self) -> Copy:
        return Copy(self.tenant, self.dataset, self.version, self.region, self.tier)


class _Input(BaseModel):
    id: f.Id
    version: f.Version
    region: f.Region
    tier: f.Folded


class Start(BaseModel):
    """An allocation that reads a dataset."""

    time: f.Time
    allocation: f.Id = Field(alias="id")
    tenant: f.Tenant
    workload: f.Id
    dataset: _Input

    @property
    def copied(self) -> Copy:
        return Copy(
            self.tenant, self.dataset.id, self.dataset.version, self.dataset.region, self.dataset.tier
        )


class End(BaseModel):
    time: f.Time
    allocation: f.Id
    reason: f.Name
    exit_code: int | None = None


Decision = Change | Start | End


def parse(document: object) -> Decision | None:
    """None for a decision about something else."""
    if not isinstance(document, dict) or not isinstance(kind := document.get("type"), str):
        raise InvalidEvent("", "expected a decision, as `hcrs run --out` and `hcrs watch --json` write them")
    if TOPIC_OF_DECISION.get(kind) == "scheduler.data":
        return build(Change, document)
    if kind == "allocation" and document.get("dataset"):
        return build(Start, document)
    if kind in MODELS:
        raise InvalidEvent(
            "type", f"{kind} is an event; give the decisions that `hcrs run --out` makes of it"
        )
    return build(End, document) if kind == "release" else None


def read_decisions(path: str) -> Iterator[Decision]:
    with reading(path) as text:
        yield from (decision for _, decision in json_values(text.read(), parse) if decision)


async def follow(
    connection: Connection, take: Callable[[list[Decision]], None], caught_up: Callable[[], bool]
) -> None:
    """Read from the topics' start. `caught_up` is called at each of their ends, and says whether to go on."""
    cells = await count_cells(connection)
    topics = [TOPIC_OF_DECISION[kind] for kind in ("allocation", "materialize", "release")]
    partitions = [(topic, cell) for topic in topics for cell in range(cells)]

    def visit(records: list[Record]) -> None:
        take([decision for record in records if (decision := _decision(record))])

    async with Reader.open(connection) as reader:
        positions: dict[Partition, int] = {each: (await reader.span(each)).start for each in partitions}
        while True:
            for partition, end in zip(partitions, await reader.ends(partitions), strict=True):
                if end < positions[partition]:
                    positions[partition] = (await reader.span(partition)).start
                if positions[partition] < end:
                    await reader.scan(partition, range(positions[partition], end), visit)
                    positions[partition] = end
            if not caught_up():
                return
            await asyncio.sleep(POLL_S)


def _decision(record: Record) -> Decision | None:
    value = record.value or b""
    if record.topic == TOPIC_OF_DECISION["allocation"] and b'"dataset"' not in value:
        return None
    try:
        if not (dict(record.headers).get("ce_source") or b"").startswith(SOURCE.encode()):
            raise BadInput("no worker wrote this record")
        return parse(orjson.loads(value))
    except (BadInput, orjson.JSONDecodeError) as error:
        log.warning("Skipped %s/%d@%d: %s", record.topic, record.partition, record.offset, error)
        return None
