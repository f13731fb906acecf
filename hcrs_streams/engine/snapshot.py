"""A state as rows of JSON, and back. docs/reference/ledger.md gives the format."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from hcrs_streams.engine.parked import Parked
from hcrs_streams.engine.roster import replica_key
from hcrs_streams.engine.service_levels import Served
from hcrs_streams.engine.state import State
from hcrs_streams.events.codec import MODELS, Spec, spec_of, validate
from hcrs_streams.events.models import Timing
from hcrs_streams.events.reports import Forecast
from hcrs_streams.forecast.history import Band
from hcrs_streams.forecast.series import Series
from hcrs_streams.policy.accounts import Account
from hcrs_streams.policy.catalog import Copy, Listing, spec_of_dataset
from hcrs_streams.policy.hosts import Host, Switching, Workload, family_of

Row = list[Any]
# Rows that only guide the solver or sum up costs. A later release may derive them differently.
_DERIVED = frozenset(
    {"band", "runtime", "arrival", "outlook", "bill", "changed", "moves", "series", "served", "pools", "warm"}
)
# The fields of a workload that most leave unset. Its row names those that are set.
_RARE = (
    *("request_id", "run", "labels", "replica", "renewals", "gpus", "priority", "line", "reason", "wake_ms"),
    *("started_ms", "endpoint", "refusals", "window", "moved_ms", "is_pinned", "is_leaving"),
    *("failed_moves", "reads"),
)
_UNSET = {field.name: field.default for field in dataclasses.fields(Workload) if field.name in _RARE}
_RARE_OF_HOSTS = ("is_up", "provider_id", "ended", "is_paused", "switch", "former", "switched_ms")
_json = orjson.Fragment


def dump(state: State, with_ended: bool = True) -> Iterator[Row]:
    """Rows whose first item is their kind, in the order in which `load` needs them."""
    world, history = state.world, state.history
    yield [
        "names",
        sorted(world.regions_seen),
        sorted(world.label_keys),
        sorted(world.selector_keys),
        world.host_resources,
    ]
    priced = (*world.links.values(), *world.offers.values(), *world.storage.values())
    for raw in (world.policy_raw, *(given.raw for given in priced)):
        yield ["event", _json(raw)]
    for d in world.datasets.values():
        yield [
            "dataset",
            _json(d.given.raw),
            d.expires_ms,
            d.copy and list(d.copy),
            d.prefetch_ms,
            str(d.cost),
            str(d.keeping),
            d.paid_until_ms,
        ]
    for h in state.hosts.values():
        liveness = [h.incarnation, h.beating, h.silent, h.external]
        yield [
            "host",
            h.name,
            h.serial,
            _json(h.raw),
            h.capacity,
            h.price,
            h.rented_ms,
            h.benefit_cores,
            *liveness,
        ]
        if rare := {name: _plain(value) for name in _RARE_OF_HOSTS if (value := getattr(h, name))}:
            yield ["host_facts", h.name, rare]
    numbers: dict[bytes, int] = {}
    for spec in (*(w.spec for w in state.workloads.values()), *(spec for spec, _ in history.recent)):
        if spec.raw not in numbers:
            numbers[spec.raw] = len(numbers)
            yield ["class", _json(spec.raw)]
    asleep = {key: w for key, w in state.workloads.items() if not w.host and not w.line}
    for holder in (*(host.work for host in state.hosts.values()), *state.queue.values(), asleep):
        for w in holder.values():
            lease = [w.allocation, w.host.name, w.expires_ms, w.token_ms] if w.host else []
            yield [
                "work",
                w.id,
                numbers[w.spec.raw],
                w.serial,
                w.since_ms,
                w.cost,
                _rare(w),
                *lease,
                w.expected_ms,
            ]
    yield from _adaptation(state)
    for key, (fingerprint, ended_ms) in state.ended.items() if with_ended else ():
        yield ["ended", key, fingerprint, ended_ms]
    yield from (["signed", note] for note in state.signed.notes())
    yield from (["verdict", key, regions] for key, regions in world.open_regions.items())
    for tenant, a in world.accounts.items():
        yield [
            "account",
            tenant,
            a.period_ms,
            a.end_ms,
            str(a.this_period),
            str(a.next_period),
            str(a.tokens),
        ]
    yield from (["band", *row] for row in history.band_rows())
    yield from (["runtime", key, *estimate] for key, estimate in history.classes.items())
    yield from (["arrival", numbers[spec.raw], at_ms] for spec, at_ms in history.recent)
    yield ["outlook", state.outlook]
    yield ["holds", state.holds]
    yield ["bill", {part: str(total) for part, total in state.bill.totals.items()}]
    yield ["clock", state.now_ms, state.seq, state.serial, state.last_placed_ms, history.arrivals]


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _adaptation(state: State) -> Iterator[Row]:
    yield from (["parked", _json(parked.given.raw), parked.since_ms] for parked in state.parked.values())
    yield from (["set_aside", key, until_ms] for key, until_ms in state.world.set_aside.items())
    yield from (["paused", name, until_ms] for name, until_ms in state.paused.items())
    notes = (*state.latency_pool, *state.recommendations.values(), state.alignment)
    yield from (["note", note] for note in notes if note)
    if state.world.hears_instances:
        yield ["hears_instances"]
    yield from (["pools", row] for row in state.world.pools.rows())
    yield from (["warm", _json(state.warm_classes[row[0]].raw), row] for row in state.warmth.rows())
    yield ["changed", [host.changed_ms for host in state.hosts.values()]]
    if moves := {key: workload.moves for key, workload in state.workloads.items() if workload.moves}:
        yield ["moves", moves]
    for name, series in sorted(state.levels.items()):
        series.accrue(state.now_ms)
        forecast = state.levels.forecasts.get(name)
        yield [
            "series",
            name,
            series.level,
            list(map(str, series.sums)),
            forecast and forecast.model_dump(),
            series.peak,
        ]
    for name, served in state.served.items():
        buckets = [(str(bound), float(count)) for bound, count in served.buckets.items()]
        yield ["served", name, float(served.requests), float(served.breaches), buckets]


def _rare(w: Workload) -> dict[str, Any] | None:
    is_usual = not (w.request_id or w.job or w.renewals or w.gpus or w.priority or w.started_ms or w.refusals)
    if (
        is_usual
        and w.host
        and w.fingerprint == w.spec.key
        and w.run is None
        and not (w.window or w.reads or w.spec.terms.movable)
    ):
        return None
    fields = {
        name: _plain(value) for name in _RARE if (value := getattr(w, name)) not in (None, _UNSET[name])
    }
    fields["fingerprint"] = w.fingerprint
    if w.timing:
        fields["timing"] = w.timing.model_dump(exclude_none=True)
    return fields | {"booked": w.booked.name} if w.booked else fields


def facts(state: State) -> Iterator[bytes]:
    """The rows on which every release must agree, given the same history."""
    yield orjson.dumps(list(state.ended.items()))
    for row in dump(state, with_ended=False):
        if row[0] not in _DERIVED:
            yield orjson.dumps(row[:-1] if row[0] == "work" else row)


def load(cell: int, rows: Iterable[Row]) -> State:
    state = State(cell)
    world, history = state.world, state.history
    specs: list[Spec] = []
    learned: dict[str, list[Row]] = {"pools": [], "warm": []}
    for kind, *row in rows:
        match kind:
            case "pools" | "warm":
                learned[kind].append(row)
            case "work":
                _load_workload(state, specs, row)
            case "ended":
                state.ended[row[0]] = (row[1], row[2])
            case "names":
                world.regions_seen, world.label_keys = set(row[0]), set(row[1])
                world.selector_keys, world.host_resources = frozenset(row[2]), tuple(row[3])
            case "event":
                state.apply_event(validate(row[0], MODELS))
            case "host":
                _load_host(state, row)
            case "class":
                specs.append(spec_of(orjson.dumps(row[0])))
            case "verdict":
                world.open_regions[row[0]] = None if row[1] is None else tuple(row[1])
            case "signed":
                state.signed.apply(row[0])
            case "account":
                world.accounts[row[0]] = Account(*map(int, row[1:]))
            case "band":
                history.bands[row[0]] = Band(*row[1:])
            case "runtime":
                history.classes[row[0]] = (row[1], row[2])
            case "arrival":
                history.recent.append((specs[row[0]], row[1]))
            case "outlook" | "holds":
                setattr(state, kind, row[0])
            case "bill":
                state.bill.totals = {part: int(total) for part, total in row[0].items()}
            case "clock":
                state.now_ms, state.seq, state.serial, state.last_placed_ms, history.arrivals = row
            case _:
                _load_adaptation(state, kind, row)
    state.workloads = dict(sorted(state.workloads.items(), key=lambda item: item[1].serial))
    for job in state.jobs.values():
        job.replicas = dict(sorted(job.replicas.items()))
    world.pools.load([row for (row,) in learned["pools"]])
    state.warmth.load([row for _, row in learned["warm"]])
    state.warm_classes = {row[0]: spec_of(orjson.dumps(terms)) for terms, row in learned["warm"]}
    for series in state.levels.values():
        series.until_ms = state.now_ms
    for old in state.leaving.values():
        old.twin = state.workloads[replica_key(old.name, old.replica)]
        old.twin.twin = old
        state.keep_domain(old)
    for name in state.followers:
        state.locate(name)
    return state


def _load_adaptation(state: State, kind: str, row: Row) -> None:
    match kind:
        case "dataset":
            given = validate(row[0])
            listing = Listing(given, spec_of_dataset(given.event), row[1], row[2] and Copy(*row[2]), row[3])
            listing.keeping, listing.paid_until_ms = int(row[5]), row[6]
            state.add_listing(listing)
            state.charge_copy(listing, int(row[4]))
        case "host_facts":
            host = state.hosts[row[0]]
            for name, value in row[1].items():
                setattr(host, name, tuple(value) if isinstance(value, list) else value)
            if host.switch:
                host.switch, state.switching[host.name] = Switching(*host.switch), host
        case "parked":
            state.park(Parked(validate(row[0], MODELS), row[1]))
        case "set_aside":
            state.set_aside(tuple(row[0]), row[1])
        case "paused":
            state.pause(*row)
        case "note":
            state.apply(row[0])
        case "hears_instances":
            state.world.hears_instances = True
        case "changed":
            for host, changed_ms in zip(state.hosts.values(), row[0], strict=True):
                host.changed_ms = changed_ms
        case "moves":
            for key, moves in row[0].items():
                state.workloads[key].moves = moves
        case "series":
            state.levels[row[0]] = Series(0, row[1], list(map(int, row[2])), row[4])
            if row[3]:
                state.levels.forecasts[row[0]] = Forecast.model_validate(row[3])
        case "served":
            buckets = Counter({float(bound): int(count) for bound, count in row[3]})
            state.served[row[0]] = Served(int(row[1]), int(row[2]), buckets)
        case _:
            raise ValueError(f"unknown kind of snapshot row: {kind}")


def _load_host(state: State, row: Row) -> None:
    name, serial, event, capacity, price, rented_ms, cores, *liveness, external = row
    given = validate(event)
    family = family_of(given.event, state.world.selector_keys)
    host = Host(name, serial, given.event, given.raw, family, tuple(capacity), price, rented_ms, cores)
    (host.incarnation, host.beating, host.silent), host.external = liveness, tuple(external)
    host.foreign = rented_ms is None and given.event.cell != state.world.cell
    state.add_host(host)


def _load_workload(state: State, specs: list[Spec], row: Row) -> None:
    name, number, serial, since_ms, cost, rare, *lease, expected_ms = row
    spec, rare = specs[number], rare or {}
    w = Workload(f"{spec.tenant}/{name}", name, spec, spec.key, None, None, None, None, serial, since_ms)
    w.cost, w.expected_ms = cost, expected_ms
    for field in rare.keys() & {*_RARE, "fingerprint"}:
        setattr(w, field, tuple(rare[field]) if field in ("gpus", "renewals") else rare[field])
    if "timing" in rare:
        w.timing = Timing.model_construct(**rare["timing"])
    if w.reads:
        w.reads = Copy(*w.reads)
    if w.window:
        w.window = tuple((at_ms, count, slow) for at_ms, count, slow in w.window)
    if not w.is_leaving:
        state.register(w, w.replica)
    if lease:
        w.allocation, host, w.expires_ms, w.token_ms = lease
        if w.is_leaving:
            w.key = f"{replica_key(w.key, w.replica)}\t{w.allocation}"
            state.leaving[lease[0]] = w
        else:
            state.watch_lease(w)
        state.occupy(w, state.hosts[host], +1)
    else:
        state.queue.restore(w)
        state.book(w, state.hosts[rare["booked"]] if "booked" in rare else None)
