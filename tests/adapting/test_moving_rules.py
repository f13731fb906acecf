"""Moves under budgets, spreads, reservations and named resources, also when they fail."""

from collections import Counter

import pytest

from tests.adapting.test_moves import begin_move, movable, moves, served, started
from tests.adapting.test_regrouping import in_use, one_by_one
from tests.kit import (
    DAY,
    FRANKFURT,
    HOME,
    HOUR,
    OHIO,
    Scheduler,
    egress,
    execution,
    instance,
    latency,
    manifest,
    node,
    offer,
    policy,
    renew,
    tick,
    when,
)


def chat(s, *places, rules=None, **fields):
    """Work that starts far from its data."""
    classes = policy(context_classes={"interactive": {"l99_ms": 120}}, **(rules or {}))
    work = movable("chat", context_class="interactive", data={"region": HOME}, **fields)
    s.at(0, classes, latency(HOME, OHIO, 90), latency(HOME, FRANKFURT, 2), *places, work)


def test_no_move_takes_a_reserved_node(s):
    s.at(1, offer("m", 1.0), movable("web"))
    s.at(2, node("n1"), manifest("booked", 8, reserve=True, not_before=when(HOUR), lease="1h"))
    assert s.at(HOUR).hosts() == {"booked": "n1"}
    assert [move["host"] for move in moves(s.at(3 * HOUR))] == ["n1"]


def test_work_moves_only_to_named_resources_that_are_free(s):
    s.at(1, offer("dear", 1.0, 2, named={"fpga": 1}))
    one_by_one(s, *(movable(f"w{n}", 2, named={"fpga": 1}) for n in range(3)))
    s.at(10, offer("without", 0.1), node("n1", named={"fpga": 2}))
    assert [move["host"] for move in moves(s.at(HOUR))] == ["n1", "n1"]
    assert in_use(s) == {"dear": 1, "n1": 1}


def test_moves_stay_within_a_sites_resource(s):
    seats = {FRANKFURT: {"named": {"matlab": 3}}, OHIO: {"named": {"matlab": 2}}}
    work = (movable(f"w{n}", named={"matlab": 1}) for n in range(3))
    s.at(1, policy(regions=seats), offer("dear", 1.0), *work)
    s.at(2, offer("cheap", 0.2, region=OHIO), offer("unlicensed", 0.1, region="aws/eu-west-2"))
    s.at(HOUR)
    assert in_use(s) == {"dear": 1, "cheap": 2}


def test_a_budget_has_to_hold_a_move_until_a_renewed_lease_ends(s):
    rules = {"tenants": {"acme": {"budget": {"dollars": 12}}}}
    chat(s, offer("m", 0.1, region=OHIO), offer("m", 0.5), rules=rules, lease="1h")
    s.at(10, renew("chat", "100h")).one("renewal")
    s.at(300, served(100))
    s.at(101 * HOUR, tick)
    assert s.dollars() <= 12


def test_a_move_that_fails_breaks_no_spread(s):
    s.at(1, *(offer("dear", 1.0, zone=zone) for zone in "ab"), movable("web", count=2, spread="zone"))
    first = s.decisions.of("allocation")
    s.at(2, *map(started, first))
    s.at(590, offer("cheap", 0.1, zone="c", limit=1))
    new = s.at(600).one("allocation")
    s.at(610, instance(next(d["host"] for d in first if d["replica"] != new["replica"]), "failed"))
    s.at(620, execution(new, "refused"))
    zones = Counter(w.host.machine.zone for w in s.cell.state.workloads.values() if w.host)
    assert max(zones.values()) == 1


def test_a_renewal_during_a_move_that_fails_breaks_no_reservation():
    s = Scheduler()
    old = s.at(1, node("n1", cost_per_hour=2), movable("web", lease="1h")).one("allocation")
    s.at(2, started(old), manifest("booked", 8, reserve=True, not_before=when(2 * HOUR), lease="1h"))
    s.at(590, offer("cheap", 0.1))
    new = s.at(600).one("allocation")
    s.at(610, renew("web", "10h"))
    s.at(620, execution(new, "refused"), offer("cheap", 0.1, limit=0))
    assert s.at(2 * HOUR).hosts() == {"booked": "n1"}
    s.audit()


def test_a_restart_changes_no_move_off_a_draining_node():
    s = Scheduler()
    chat(s, node("far", region=OHIO), *(offer("m", 0.5, zone=zone) for zone in "ab"))
    s.at(10, node("far", region=OHIO, state="draining"))
    s.restart()
    assert len(moves(s.at(301, served(100)))) == 1
    s.audit()


def test_one_tenants_budget_keeps_no_other_back(s):
    s.at(1, policy(tenants={"poor": {"budget": {"dollars": 10.5}}}), offer("small", 1.0, 2))
    one_by_one(s, movable("p", 2, tenant="poor", lease="10h"), *(movable(f"w{n}", 2) for n in range(3)))
    s.at(10, offer("big", 1.1))
    assert {move["workload"] for move in moves(s.at(3 * HOUR))} >= {"w0", "w1", "w2"}


@pytest.mark.parametrize(
    "work",
    [
        [movable(name, 4, named={"matlab": 1}) for name in "ab"],
        [movable("web", 4, count=2, spread={"over": "zone", "max": 2})],
    ],
    ids=["site_resource", "spread"],
)
def test_two_that_move_one_at_a_time_can_leave_one_host(s, work):
    s.at(1, policy(regions={FRANKFURT: {"named": {"matlab": 100}}}), offer("dear", 1.0), *work)
    s.at(2, offer("cheap", 0.1))
    s.at(12 * HOUR)
    assert in_use(s) == {"cheap": 1}


def test_work_that_shares_a_host_and_a_sites_resource_moves_as_far_as_there_are_seats(s):
    seats = {FRANKFURT: {"named": {"matlab": 3}}, HOME: {"named": {"matlab": 2}}}
    data = {"region": HOME, "gb_per_hour": 100}
    work = (movable(f"w{n}", 1, named={"matlab": 1}, data=data) for n in range(3))
    s.at(1, policy(regions=seats), egress(HOME, FRANKFURT, 0.09), offer("m", 1.0), *work)
    s.at(2, node("n1"))
    assert len(moves(s.at(6 * HOUR))) == 2


def test_a_failed_move_cannot_take_a_tenant_over_its_budget(s):
    s.at(0, policy(tenants={"acme": {"budget": {"dollars": 10, "period": "1d"}}}))
    _, new = begin_move(s, lease="1h")
    s.at(610, renew("web", "9h"))
    s.at(620, manifest("more", 8, lease="12h"))
    s.at(630, execution(new, "refused"))
    s.at(DAY - 1, tick)
    assert s.dollars() <= 10.1


def test_failed_moves_are_not_refusals_by_its_host(s):
    old, new = begin_move(s)
    s.at(610, execution(new, "refused"))
    second = 610
    while not (again := moves(s.at(second := second + 60))):
        assert second < HOUR
    s.at(second + 1, execution(again[0], "refused"))
    fresh = s.at(second + 2, {"type": "instance", "host": old["host"], "state": "gone"}).one("allocation")
    assert s.at(second + 3, execution(fresh, "refused")).of("rejection") == []


def test_a_follower_is_not_stranded_by_a_move_that_fails(s):
    s.at(1, offer("dear", 1.0), offer("small", 0.1, cpu=1), movable("store"))
    s.at(590, offer("cheap", 0.4, region=OHIO), offer("small", 0.1, cpu=1, region=OHIO))
    new = s.at(600).one("allocation")
    s.at(610, manifest("llm", near={"workload": "store"}))
    s.at(620, execution(new, "refused"))
    assert s.decisions.of("allocation", "llm")[-1]["region"] == FRANKFURT
