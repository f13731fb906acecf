"""The commands on ledgers with moves, reports, plugins, switches, datasets and advice."""

import csv
from collections import Counter
from unittest.mock import patch

import pytest

from hcrs_streams.audit.instant import state_at
from hcrs_streams.audit.policy_diff import displaced
from hcrs_streams.engine.engine import Engine
from hcrs_streams.events.codec import validate
from tests import kit
from tests.audit.histories import GATE, adaptive, dataset, dual, tier, validation
from tests.kit import (
    DAY,
    FRANKFURT,
    HOME,
    HOUR,
    OHIO,
    Scheduler,
    execution,
    hcrs,
    manifest,
    node,
    offer,
    policy,
)


@pytest.fixture
def ask(tmp_path):
    """Runs a command on a scheduler's ledger. Each list of events becomes a file."""

    def run(s, *arguments):
        folder = tmp_path / f"{id(s)}-{len(s.disk.entries)}"
        ledger = folder if folder.exists() else s.save(folder)
        given = (kit.write_events(tmp_path / "e.jsonl", *a) if isinstance(a, list) else a for a in arguments)
        return hcrs(*given, "--ledger", ledger)

    return run


def moving():
    s = Scheduler(snapshot_after=1)
    old = s.at(1, offer("dear", 1.2), manifest("web", 8, movable=True)).one("allocation")
    s.at(590, offer("cheap", 0.4))
    return s, old, s.at(600).one("allocation")


@pytest.mark.parametrize("seed", [0, 3])
def test_a_random_history_is_read_as_the_engine_had_it(ask, tmp_path, seed):
    s, seen = adaptive(seed)
    s.audit()
    for second, truth in list(seen.items())[::3]:
        cell = kit.read_disk(lambda source, at=second: state_at(source, kit.ms(at)), s.disk)
        held = ("workload", "replica", "allocation", "host", "since", "expires")
        assert {tuple(w[name] for name in held) for w in cell["running"]} == truth["running"]
        assert {(w["workload"], w["reason"]): w["replicas"] for w in cell["waiting"]} == truth["waiting"]
        assert {(h["host"], h["region"], h["state"], h["workloads"]) for h in cell["hosts"]} == truth["hosts"]
    assert ask(s, "replay", "what-if").out.endswith("No difference.\n")
    assert ask(s, "forecast").code == ask(s, "status").code == ask(s, "report", "--out", tmp_path).code == 0
    (day,) = csv.DictReader(next(tmp_path.glob("compliance/*")).read_text().splitlines())
    assert Counter("replaces" in d for d in s.decisions.of("allocation")) == {
        True: int(day["moves"]),
        False: int(day["placed"]),
    }
    rows = csv.DictReader(next(tmp_path.glob("cost/*")).read_text().splitlines())
    assert sum(float(row["BilledCost"]) for row in rows) == pytest.approx(s.dollars())
    assert ask(s, "replay", "export", "--to", tmp_path / "copy").code == 0
    assert hcrs("replay", "verify", "--ledger", tmp_path / "copy").code == 0


def test_a_move_is_explained_and_shown_in_both_places(ask):
    s, old, new = moving()
    assert "Both copies still run." in ask(s, "explain", "web").out
    assert f"{new['host']} (moving from {old['host']})" in ask(s, "status").out
    assert "1 running (1 in two places" in ask(s, "replay", "state", "--at", kit.when(610)).out
    s.at(700)
    for name in ("acme/web", new["id"]):
        told = ask(s, "explain", name).out
        assert (
            f"moved from {old['host']} (dear on_demand, {FRANKFURT}), where it was placed for $1.2000" in told
        )
        assert "(consolidation)" in told and "ran for 60 s, which cost $0.0200." in told


def test_a_move_that_was_given_up_says_so(ask):
    s, _, new = moving()
    s.at(630, execution(new, "refused"))
    handover = ask(s, "explain", "web", "--json").json()[-1]["move"]["handover"]
    assert handover == {"seconds": 30, "usd": pytest.approx(0.4 / 120), "given_up": "abandoned"}


def test_work_that_waits_for_plugins_is_explained_planned_and_counted(ask):
    s = Scheduler(snapshot_after=1)
    s.at(0, policy(plugins=[GATE]), node("n1"), manifest("a", tenant="bank"))
    s.at(1, manifest("a", tenant="bank"))
    assert ask(s, "status", "--json").json()[0]["tenants"][0]["waiting"] == 1
    planned = ask(s, "plan", [manifest("b", tenant="bank")])
    assert planned.code == 0 and "on n1" in planned.out and "the plugins gate allow it" in planned.out
    s.at(2, validation(s, "bank/a", lease="1h"))
    waited, placed = ask(s, "explain", "bank/a", "--json").json()
    assert (waited["decision"]["reason"], placed["candidates"][0]["chosen"]) == ("validation", True)


def test_a_start_weeks_away_is_estimated_beside_movable_work(ask):
    s = Scheduler()
    s.at(0, node("n1"), manifest("long", 8, movable=True, lease="20d"))
    s.at(1, manifest("next", 8))
    assert ask(s, "status", "--json").json()[0]["workloads"][0]["estimated_start"] == kit.when(20 * DAY)


def test_the_copies_of_a_dataset_are_places_where_its_data_lay(ask):
    s, eu = Scheduler(snapshot_after=1), {"classifications": "EU-Personal"}
    tiers = [tier(FRANKFURT, "standard", 0.02), tier(HOME, "disk", 5)]
    s.at(
        0,
        policy(),
        *tiers,
        node("n1", region=FRANKFURT),
        dataset(),
        manifest("etl", near={"dataset": "docs"}),
    )
    s.at(HOUR, dataset(**eu))
    s.at(2 * HOUR, dataset(version=2, lease="4h", **eu))
    s.at(3 * HOUR, policy("2") | {"regions": {HOME: {"jurisdictions": "EU"}}})
    s.at(9 * HOUR, kit.tick)
    stays = ask(s, "audit", "--classification", "EU-Personal", "--each", "--json").json()
    assert [(x["workload"] or x["version"], x["region"], x["hours"], x["ended_by"]) for x in stays] == [
        ("1", FRANKFURT, 2, "invalidated"),
        ("etl", FRANKFURT, 2, "policy_changed"),
        ("2", FRANKFURT, 1, "policy_changed"),
        ("2", HOME, 3, "expired"),
    ]
    sums = ask(s, "audit", "--classification", "EU-Personal", "--json").json()
    assert [(x["workloads"], x["datasets"], x["dataset_hours"]) for x in sums] == [(1, 1, 3), (0, 1, 3)]
    (row,) = ask(s, "replay", "state", "--at", kit.when(4 * HOUR), "--json").json()[0]["datasets"]
    assert (row["region"], row["tier"], row["classifications"]) == (HOME, "disk", ["EU-Personal"])


def what_if(ask, s, *arguments):
    found = ask(s, "replay", "what-if", "--json", *arguments).json()
    return found["recorded"], found["what_if"]


def test_an_exit_ends_its_own_replica_as_long_after_its_start(ask):
    s = Scheduler()
    first, second = s.at(0, offer("m", 1.0), node("n1", 1), manifest("job", 8, count=2)).of("allocation")
    s.at(HOUR, execution(first, "exited", exit_code=3))
    s.at(3 * HOUR, execution(second, "exited"))
    s.at(9 * HOUR, kit.tick)
    # Now they run one after the other, and the allocations have other ids.
    was, now = what_if(ask, s, "--prices", [offer("m", 1.0, limit=1)])
    assert (was["core_hours"], now["core_hours"], now["longest_wait_s"]) == (32, 32, HOUR)


def test_a_report_does_not_reach_another_instance_of_the_same_name(ask):
    s = Scheduler()
    lost = s.at(0, offer("m", 1.0), manifest("a", 8)).one("provision")
    s.at(HOUR, kit.instance(lost["host"], "interrupted"))
    s.at(2 * HOUR, kit.tick)
    was, now = what_if(ask, s, "--prices", [offer("other", 0.5)])
    assert (was["placed"], now["placed"]) == (2, 1)


def test_a_move_that_the_record_lacks_starts_and_is_handed_over(ask):
    s = Scheduler()
    made = s.at(0, node("n1", 1), offer("a", 1.0), offer("b", 2.0), manifest("web", 8, movable=True))
    s.at(
        1, kit.instance(made.one("provision")["host"], "ready"), execution(made.one("allocation"), "started")
    )
    s.at(5 * HOUR + 1, offer("a", 2.1))
    s.at(9 * HOUR, kit.tick)
    was, now = what_if(ask, s, "--prices", [offer("b", 1.2)])
    assert (was["moves"], now["moves"]) == (0, 1)
    assert now["core_hours"] == pytest.approx(8 * (9 + 1 / 60))


def test_an_approval_reaches_the_same_proposal_under_another_id(ask):
    s = Scheduler()
    made = s.at(0, policy(advisory="purchases"), offer("m", 1.0), manifest("small"), manifest("big", 8))
    s.at(60, {"type": "approve", "id": made.of("recommendation")[-1]["id"]})
    s.at(HOUR, kit.tick)
    was, now = what_if(ask, s, "--fleet", [node("n1", 1)])
    assert (was["unplaced"], now["unplaced"], now["regions"]) == (1, 0, {FRANKFURT: 1, HOME: 1})


def test_plugins_and_boots_that_the_record_lacks_go_well(ask):
    s = Scheduler()
    s.at(0, policy(), dual("n1"), manifest("win", tenant="bank", os="windows"))
    s.at(HOUR, kit.tick)
    was, now = what_if(ask, s, "--policy", [policy(plugins=[GATE], os_balance={"windows": 1})])
    assert (was["placed"], now["placed"], now["longest_wait_s"]) == (0, 1, 600)


def test_slow_requests_in_one_region_move_nothing_in_another(ask):
    s = Scheduler()
    work = manifest("chat", 8, movable=True, context_class="chat")
    s.at(0, policy(context_classes={"chat": {"l99_ms": 9}}), offer("m", 1.0, region=OHIO), work)
    slow = {"type": "requests", "tenant": "acme", "workload": "chat", "count": 9}
    s.at(400, slow | {"latency_ms": {"9": 0, "inf": 9}})
    was, now = what_if(ask, s, "--fleet", [node("n1")])
    assert (was["moves"], now["moves"]) == (1, 0)


@pytest.mark.parametrize("action", ["rerun", "what-if"])
def test_a_fault_of_the_engine_is_not_blamed_on_the_ledger(ask, action):
    s, *_ = moving()
    with patch.object(Engine, "step", side_effect=KeyError("bug")):
        outcome = ask(s, "replay", action)
    assert outcome.code == 3 and "no verdict on the ledger" in outcome.err


@pytest.mark.parametrize(("allowed", "expected"), [(OHIO, []), (FRANKFURT, [(OHIO, FRANKFURT)])])
def test_a_policy_that_forbids_one_end_of_a_move_stops_no_work(allowed, expected):
    s = Scheduler()
    s.at(1, policy(), offer("m", 1.0), manifest("web", 8, movable=True))
    s.at(2, offer("m", 0.1, region=OHIO))
    assert s.at(310).one("allocation")["region"] == OHIO
    rules = policy("2", tenants={"acme": {"classifications": "EU-Personal"}})
    rows = displaced(s.cell.state, validate(rules | {"regions": {allowed: {"jurisdictions": "EU"}}}))
    assert [(row["was"]["region"], row["then"]["region"]) for row in rows] == expected
