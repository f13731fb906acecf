import math

from hcrs_streams.events.codec import validate
from hcrs_streams.pipeline import trainer
from tests.kit import (
    DAY,
    HOUR,
    OHIO,
    Scheduler,
    complete,
    instance,
    manifest,
    ms,
    node,
    offer,
    policy,
    tick,
    when,
)
from tests.servers import eventually

POOLS = [offer("m", price, zone=zone, purchase="spot") for zone, price in (("a", 0.100), ("b", 0.101))]


def spot(name):
    return manifest(name, 8, interruptible=True)


def test_a_pool_that_interrupted_is_avoided_after_it_is_back_and_a_restart_changes_nothing(s):
    host = s.at(0, *POOLS, spot("first")).one("provision")["host"]
    s.at(60, instance(host, "interrupted"))
    s.restart()
    assert s.at(HOUR / 2, spot("second")).one("provision")["zone"] == "b"


def test_work_with_a_deadline_takes_spot_only_while_there_is_time_to_run_again(s):
    s.at(0, *POOLS, offer("full", 1.0))
    due = {"interruptible": True, "lease": "1h"}
    s.at(
        2,
        manifest("tight", 8, deadline=when(1.5 * HOUR), **due),
        manifest("slack", 8, deadline=when(4 * HOUR), **due),
    )
    assert s.at(HOUR).one("provision")["purchase"] == "on_demand"
    rented = s.at(2 * HOUR).one("provision")
    assert rented["purchase"] == "spot"
    s.at(2.7 * HOUR, instance(rented["host"], "interrupted"))
    assert s.at(3 * HOUR).one("provision")["purchase"] == "on_demand"
    assert not s.decisions.of("rejection")


def test_the_bandit_shuns_a_pool_where_work_is_slow_and_breaks_no_rule(s):
    rules = policy(spot={"bandit": True}, context_classes={"chat": {"l99_ms": 100}})
    s.at(0, rules, *POOLS, offer("m", 0.01, region=OHIO, purchase="spot"))
    for n in range(1, 60):
        work = spot(f"w{n}") | {"context_class": "chat", "classifications": "EU-Personal", "lease": 50}
        rented = s.at(100 * n, work).one("provision")
        bucket = "inf" if rented["zone"] == "a" else "100"
        served = {
            "type": "requests",
            "tenant": "acme",
            "workload": f"w{n}",
            "count": 1,
            "latency_ms": {"100": 0} | {bucket: 1},
        }
        s.at(100 * n + 1, instance(rented["host"], "ready"), served)
    zones = [d["zone"] for d in s.decisions.of("provision")]
    assert set(zones) == {"a", "b"}
    assert zones[-20:].count("b") > 15


def test_many_instances_spread_over_pools_of_nearly_one_price(s):
    for n in range(24):
        host = s.at(n, *POOLS[: 2 * (not n)], spot(f"w{n}")).one("provision")["host"]
        s.at(n + 0.5, instance(host, "ready"))
    assert {d["zone"] for d in s.decisions.of("provision")} == {"a", "b"}


def test_owned_room_is_held_for_what_spot_is_expected_to_lose_but_turns_nothing_away(s):
    s.at(0, *POOLS, offer("full", 1.0), *(spot(f"w{n}") for n in range(40)))
    for n, rented in enumerate(s.decisions.of("provision")[:10]):
        s.at(60 + n, instance(rented["host"], "interrupted"))
    assert s.at(100, node("n1", 16), manifest("can-rent", 8)).rented() == ["full"]
    assert s.at(101, manifest("cannot", 8, classifications="Restricted")).hosts() == {"cannot": "n1"}
    victim = s.cell.state.workloads["acme/w39"].host.name
    assert s.at(102, instance(victim, "interrupted")).hosts() == {"w39": "n1"}


def requests_every_three_minutes(s, rules):
    s.at(0, rules, offer("gpu", 1.0))
    for n in range(1, 40):
        for rented in s.at(180 * n, manifest(f"r{n}", 8)).of("provision"):
            s.at(180 * n + 120, instance(rented["host"], "ready"))
        s.at(180 * n + 150, complete(f"r{n}"))
    return len(s.decisions.of("provision"))


def test_warm_capacity_spares_the_boots_and_is_given_back(s):
    assert requests_every_three_minutes(Scheduler(), policy()) == 39
    assert requests_every_three_minutes(s, policy(warm={})) < 5
    s.reload()
    s.at(DAY / 2)
    assert not s.cell.state.hosts


def days_of_windows_by_day(s, days):
    s.at(
        0,
        policy(os_balance={"follow": {"anticipated_workload": 1}, "every": "1h"}),
        node("w", 64, os="windows"),
    )
    for hour in range(24 * days):
        cores = 1 + round(20 * max(0, math.sin(math.pi * (hour % 24 - 6) / 12)))
        s.at(hour * HOUR, manifest(f"h{hour}", cores, os="windows", lease="1h"))


def test_forecasts_enter_as_recorded_events(s):
    days_of_windows_by_day(s, 3)
    s.restart()
    assert s.cell.state.levels.expected("cpu/windows", ms(3 * DAY + 12 * HOUR)) == 21_000


def test_a_live_scheduler_trains_in_another_process_and_does_not_wait(s, monkeypatch):
    days_of_windows_by_day(s, 1)
    monkeypatch.setattr(trainer, "_train", None)
    s.cell.trainer.is_inline, levels = False, s.cell.state.levels
    s.at(DAY + 1, tick)
    assert not levels.forecasts
    eventually(lambda: s.cell.decide(ms(DAY + 2), [validate(tick)]) or levels.forecasts, 60)
    s.commit()
    assert levels.expected("cpu/windows", ms(DAY + 12 * HOUR)) == 21_000


def test_the_buffer_holds_back_its_own_size_and_no_more(s):
    s.at(0, *POOLS, offer("full", 1.0), *(spot(f"w{n}") for n in range(4)))
    s.at(60, instance(s.decisions.of("provision")[0]["host"], "interrupted"))
    s.at(100, *(node(f"n{n}", 64, "256Gi") for n in range(10)))
    made = s.at(101, *(manifest(f"job{n}", 8) for n in range(80)))
    assert len(made.of("provision")) <= 4


def test_no_buffer_is_held_on_a_node_that_spot_work_cannot_use(s):
    s.at(0, *POOLS, offer("win", 2.0, os="windows"), *(spot(f"w{n}") for n in range(4)))
    s.at(60, instance(s.decisions.of("provision")[0]["host"], "interrupted"))
    assert s.at(100, node("n1", os="windows"), manifest("job", 8, os="windows")).hosts() == {"job": "n1"}
