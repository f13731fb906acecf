import pytest

from hcrs_streams.events.codec import InvalidEvent, validate
from tests.kit import (
    HOME,
    HOUR,
    MINUTE,
    Scheduler,
    complete,
    hcrs,
    heartbeat,
    manifest,
    node,
    offer,
    policy,
)

MANAGER = {"linux": "slurm", "windows": "hpc-pack"}


def dual(name, os="linux", **fields):
    return node(name, os=os, manager=MANAGER[os], bootable_os=["linux", "windows"], **fields)


def switch(host, os):
    return {"type": "switch", "host": host, "os": os}


def test_a_switch_drains_boots_and_waits_for_the_new_manager(s):
    s.at(0, dual("n1", incarnation=7), manifest("old"), manifest("win", os="windows"))
    assert s.at(1, switch("n1", "windows")).brief() == ["pending n1 draining"]
    assert s.at(2, manifest("late")).of("pending")
    s.reload()
    order = s.at(3, complete("old")).one("reprovision")
    assert (order["host"], order["os"], order["from_os"]) == ("n1", "windows", "linux")
    s.reload()
    assert s.at(4, dual("n1", incarnation=7)) == []
    assert s.at(600, dual("n1", "windows")).hosts() == {"win": "n1"}


def test_late_reports_of_the_former_manager_are_parked(s, tmp_path):
    s.at(0, dual("n1"), switch("n1", "windows"), manifest("win", os="windows"))
    s.at(600, dual("n1", "windows"))
    late = [
        dual("n1", state="down"),
        dual("n1", cpu=64, incarnation=3),
        *[heartbeat("n1", manager="slurm")] * 3,
    ]
    assert [decision for n, report in enumerate(late) for decision in s.at(601 + n, report)] == []
    assert s.at(HOUR) == []
    host = s.cell.state.hosts["n1"]
    assert (host.state, host.machine.os, host.capacity[0]) == ("ready", "windows", 8000)
    pool = hcrs("status", "late-reports", "--ledger", s.save(tmp_path / "ledger"), "--json").json()[0]
    assert [report["state"] for report in pool["late_reports"]] == ["down", "ready", "alive"]


def test_the_latency_pool_is_bounded(s):
    s.at(0, dual("n1"), switch("n1", "windows"))
    s.at(1, *[dual("n1", state="down")] * 300)
    assert len(s.cell.state.latency_pool) == 256


def test_a_boot_that_never_ends_times_out(s):
    s.at(0, dual("n1"), switch("n1", "windows"), manifest("job"))
    assert s.at(29 * MINUTE) == []
    assert s.at(31 * MINUTE, heartbeat("n1")).brief() == ["alert n1 boot_timeout"]
    assert s.cell.drift.counts == {"boot_timeout": 1}
    assert s.at(32 * MINUTE, dual("n1")).hosts() == {"job": "n1"}


def test_an_order_can_be_refused_or_called_off(s):
    s.at(0, node("fixed"), dual("n1", cpu=16), manifest("job", 16))
    assert s.at(1, switch("fixed", "windows"), switch("none", "linux")).brief() == [
        "refusal fixed cannot_switch",
        "refusal none cannot_switch",
    ]
    s.at(2, switch("n1", "windows"))
    s.at(3, switch("n1", "linux"))
    assert not s.at(4, complete("job")).of("reprovision")


def boot(s, made, second):
    return s.at(second, *(dual(order["host"], order["os"]) for order in made.of("reprovision")))


def test_nothing_switches_unless_the_policy_asks(s):
    s.at(0, dual("n1"), dual("n2"), manifest("win", os="windows"))
    assert s.at(5 * HOUR) == []


def test_a_fixed_share_is_reached_a_few_nodes_at_a_time(s):
    made = s.at(
        0, policy(os_balance={"windows": 0.5, "max_switching": 2}), *(dual(f"n{n}") for n in range(8))
    )
    assert len(made.of("reprovision")) == 2
    assert s.at(10 * MINUTE - 1) == []
    boot(s, made, 10 * MINUTE + 1)
    boot(s, s.at(15 * MINUTE), 25 * MINUTE + 1)
    assert s.at(5 * HOUR) == []
    assert (s.cell.state.alignment["aligned"], s.cell.state.alignment["windows"]) == (1, 0.5)


def test_alternating_demand_does_not_flip_nodes_back_and_forth(s):
    s.at(0, policy(os_balance={"follow": {"pending_workload": 1}}), *(dual(f"n{n}") for n in range(4)))
    for step in range(1, 48):
        os = ("linux", "windows")[step % 2]
        work = [manifest(f"{step}-{n}", 8, os=os, lease="4m", max_wait="4m") for n in range(6)]
        boot(s, s.at(300 * step + 100, *work), 300 * step + 399)
    for name in s.cell.state.hosts:
        orders = [d for d in s.decisions.of("reprovision") if d["host"] == name]
        assert len(orders) <= 4
    assert s.decisions.of("reprovision")


@pytest.mark.parametrize(
    "signal",
    [
        "historical_use",
        "current_activity",
        "pending_workload",
        "network_environment",
        "environment_condition",
        "anticipated_workload",
        "submission_history",
    ],
)
def test_each_signal_can_turn_a_node(s, signal):
    hosts = [dual("w", "windows"), node("lost", os="windows", state="down"), dual("a"), dual("b")]
    near = {"os": "windows", "data": {"region": HOME}, "max_latency_ms": 5}
    s.at(
        1,
        policy(os_balance={"follow": {signal: 1}}),
        *hosts,
        *(manifest(f"w{n}", 8, **near) for n in range(3)),
    )
    s.at(HOUR + 1)
    assert {order["os"] for order in s.decisions.of("reprovision")} == {"windows"}


def test_a_node_is_not_switched_when_that_costs_more_than_it_gains(s):
    rules = policy(os_balance={"follow": {"pending_workload": 1, "current_activity": 1}})
    work = [manifest(f"l{n}", 8, lease="2d") for n in range(2)]
    work += [manifest(f"w{n}", 8, os="windows", lease="1h") for n in range(4)]
    s.at(1, rules, dual("w", "windows"), dual("a"), dual("b"), *work)
    s.at(30 * MINUTE)
    assert s.cell.state.alignment["windows_wanted"] > 0.6
    assert not s.cell.state.switching


def test_the_policy_needs_one_proportion():
    with pytest.raises(InvalidEvent, match="either"):
        validate(policy(os_balance={}))


def test_a_restart_does_not_change_when_the_first_analysis_runs():
    def run(restarts):
        s = Scheduler()
        s.at(0, policy(heartbeat_timeout="1d"), node("n1", bootable_os=["linux", "windows"]))
        s.at(10, heartbeat("n1"))
        s.restart() if restarts else None
        s.at(2000, heartbeat("stranger"))
        return s.at(2000, policy("2", heartbeat_timeout="1d", os_balance={"windows": 1})).brief()

    assert run(False) == run(True)


def test_work_evicts_on_a_node_whose_switch_is_called_off(s):
    dual = node("n1", manager="slurm", bootable_os=["linux", "windows"])
    s.at(0, policy(), dual, offer("m", 0.4), manifest("low", 8))
    s.at(1, {"type": "switch", "host": "n1", "os": "windows"})
    urgent = manifest("urgent", priority=9, classifications="Restricted")
    assert s.at(2, urgent).one("pending")["reason"] == "provider"
    assert s.at(3, {"type": "switch", "host": "n1", "os": "linux"}).hosts().get("urgent") == "n1"


def test_a_node_that_goes_to_another_cell_is_not_booted_by_this_one(s):
    dual = {"manager": "slurm", "bootable_os": ["linux", "windows"]}
    s.at(0, node("n1", **dual), manifest("a"))
    s.at(1, {"type": "switch", "host": "n1", "os": "windows"})
    assert s.at(2, node("n1", cell=1, **dual)).of("reprovision") == []
