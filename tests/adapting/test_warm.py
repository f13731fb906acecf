"""Warm capacity where it meets limits, prices and other work."""

from tests.kit import (
    DAY,
    FRANKFURT,
    HOUR,
    OHIO,
    Scheduler,
    hcrs,
    manifest,
    node,
    offer,
    policy,
    tick,
)
from tests.pipeline.worlds import AZURE


def hours(s, first, last):
    for hour in range(first, last + 1):
        s.at(hour * HOUR, tick)


def idle(s):
    return list(s.cell.state.idle_instances.values())


def office_hours(s, days, count=10, **fields):
    """`count` workloads from 09:00 to 17:00. It stops at 08:00 of the day after."""
    for hour in range(1, 24 * days + 9):
        work = [manifest(f"w{hour}-{n}", 8, lease="8h", **fields) for n in range(count * (hour % 24 == 9))]
        s.at(hour * HOUR, tick, *work)
    return days * DAY + 8 * HOUR


def test_one_short_job_does_not_double_a_steady_fleet(s):
    s.at(0, policy(warm={}), offer("m", 1.0), *(manifest(f"web{n}", 8) for n in range(20)))
    s.at(60, manifest("once", 8, lease="1m"))
    hours(s, 1, 5 * 24)
    assert len(idle(s)) == 0


def test_nothing_is_rented_ahead_while_the_forecast_already_runs(s):
    s.at(0, policy(warm={}), offer("m", 1.0))
    for hour in range(1, 5 * 24):
        tenant = "day" if hour % 24 < 12 else "night"
        s.at(hour * HOUR, *(manifest(f"w{hour}-{n}", 8, tenant=tenant, lease="1h") for n in range(10)))
    s.at(5 * DAY - HOUR / 2, tick)
    assert len(idle(s)) == 0


def test_warm_capacity_stays_within_the_quota_over_several_rounds(s):
    s.at(0, policy(warm={}), offer("m", 1.0))
    now = office_hours(s, 4)
    s.at(now + 1, policy("2", warm={}, tenants={"acme": {"quota": {"cpu": 16}}}))
    for second in range(10):
        s.at(now + HOUR - 100 + second, tick)
    assert len(idle(s)) == 2


def test_nothing_is_rented_ahead_for_a_tenant_whose_budget_is_spent(s):
    rules = policy(warm={}, tenants={"acme": {"budget": {"dollars": 321, "period": "365d"}}})
    s.at(0, rules, offer("m", 1.0))
    now = office_hours(s, 4)
    made = s.at(now + HOUR, *(manifest(f"late{n}", 8, lease="8h") for n in range(10)))
    assert {d["reason"] for d in made.of("pending")} == {"budget"}
    s.at(now + 10 * HOUR, tick)
    assert s.dollars() < 1.1 * 321


def azure_windows():
    return [offer("d", 0.5, region=AZURE), offer("d", 1.0, region=AZURE, os="windows", licence_included=True)]


def test_instances_rented_ahead_use_the_owned_licences(s):
    s.at(0, policy(warm={}, pricing={"hybrid_benefit_cores": 800}), *azure_windows())
    now = office_hours(s, 4, os="windows")
    assert s.decisions.of("provision")[0]["price_per_hour"] == 0.5
    assert {d["price_per_hour"] for d in s.at(now + HOUR - 60).of("provision")} == {0.5}


def test_an_idle_node_is_counted_once_toward_warm_capacity(s):
    s.at(0, policy(warm={}), offer("m", 1.0))
    now = office_hours(s, 4)
    s.at(now + 1, *(node(f"n{n}") for n in range(5)))
    assert len(s.at(now + HOUR - 60).of("provision")) == 5


def test_looking_ahead_outlives_a_new_policy_with_guardrails(s):
    rego = f'package hcrs\n\ndeny_region contains "no" if input.region.name == "{OHIO}"\n'
    s.at(0, policy(warm={}, guardrails={"g": rego}), offer("m", 1.0), offer("m", 0.5, region=OHIO))
    now = office_hours(s, 4)
    s.at(now + 1, policy("2", warm={}, guardrails={"g": rego}))
    assert {d["region"] for d in s.at(now + HOUR - 60).of("provision")} == {FRANKFURT}


def test_no_reservation_is_advised_that_is_dearer_than_what_was_paid(tmp_path):
    s = Scheduler()
    listed = azure_windows()[1] | {"purchase": "reserved", "limit": 0, "price_per_hour": 0.8}
    rules = policy(pricing={"hybrid_benefit_cores": 800})
    made = s.at(0, rules, *azure_windows(), listed, manifest("web", 8, os="windows"))
    assert made.one("provision")["price_per_hour"] == 0.5
    s.at(8 * DAY, tick)
    (row,) = hcrs("forecast", "--ledger", s.save(tmp_path), "--json").json()["reservations"]
    assert (row["buy"], row["saving_usd_per_month"]) == (0, 0)


def test_warm_work_does_not_keep_a_dear_instance_alive(s):
    s.at(0, policy(warm={}), offer("m", 0.4), offer("gpu", 30.0, 96, "768Gi", gpu=8))
    now = office_hours(s, 4, count=2)
    s.at(now + 1, manifest("train", 8, gpu=8, lease="70m"))
    s.at(now + HOUR, *(manifest(f"late{n}", 8, lease="8h") for n in range(2)))
    before = s.dollars()
    s.at(now + 10 * HOUR, tick)
    assert s.dollars() - before < 20


def test_room_that_lacks_a_named_resource_is_not_warm(s):
    s.at(0, policy(warm={}), offer("m", 1.0, named={"iops": 1000}), node("n1", 128, "512Gi"))
    now = office_hours(s, 4, named={"iops": 1000})
    assert len(s.at(now + HOUR - 60).of("provision")) == 10


def test_other_work_does_not_make_warm_instances_come_and_go(s):
    s.at(0, policy(warm={}), offer("m", 1.0), offer("arm", 1.0, arch="arm64"))
    now = office_hours(s, 4) + HOUR
    start = len(s.decisions)
    for n in range(12):
        s.at(now + n * 300, manifest(f"ci{n}", 8, arch="arm64", count=10, lease="2m"))
    assert [d.get("instance_type") for d in s.decisions[start:]].count("m") <= 10


def test_classes_share_their_tenants_budget_for_warm_room(s):
    rules = policy(warm={}, tenants={"acme": {"budget": {"dollars": 4 * 80 + 41, "period": "365d"}}})
    s.at(0, rules, offer("m", 1.0), offer("arm", 1.0, arch="arm64"))
    for hour in range(1, 4 * 24 + 9):
        work = [manifest(f"{a}-{hour}", 8, lease="8h", count=5, arch=a) for a in ("amd64", "arm64")]
        s.at(hour * HOUR, tick, *work * (hour % 24 == 9))
    s.at(4 * DAY + 9 * HOUR - 60)
    assert len(idle(s)) == 5
