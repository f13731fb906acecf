"""Waiting and reserved work, when its hosts or its rules change."""

from tests.kit import (
    DAY,
    HOME,
    OHIO,
    Scheduler,
    manifest,
    node,
    offer,
    policy,
    tick,
    when,
)


def test_work_that_can_wait_takes_spare_room_on_an_instance_rented_later(s):
    s.at(0, offer("m", 0.4), manifest("batch", lease="1h", deadline=when(DAY)))
    s.at(10, manifest("web", 2, lease="10h"))
    s.at(DAY)
    assert s.decisions.rented() == ["m"]


def test_a_restart_after_two_zones_have_become_one_does_not_stop_the_engine():
    s = Scheduler(snapshot_after=1)
    s.at(0, node("n1", zone="a"), node("n2", zone="b"), manifest("db", count=4, spread="zone"))
    s.at(1, node("n2", zone="a", state="draining"))
    for second in range(2, 20):
        s.at(second, tick)
    s.restart()
    assert s.at(20, node("n3", zone="c")).hosts() == {"db": "n3"}


def test_a_node_that_states_its_zone_gets_no_second_replica_of_a_spread(s):
    s.at(0, node("n1"), manifest("db", count=2, spread="zone"))
    assert s.at(1, node("n1", zone="a")).hosts() == {}


def test_a_restart_after_a_change_of_zone_leaves_a_ledger_that_verifies():
    s = Scheduler(snapshot_after=1)
    s.at(0, node("n1", zone="a"), node("n2", zone="b"), manifest("db", 8, count=3, spread="zone"))
    s.at(1, node("n2", zone="c"))
    for second in range(2, 20):
        s.at(second, tick)
    s.restart()
    s.at(20, node("n3", zone="b"))
    s.verify()


def test_a_reserved_gang_starts_whole_or_not_at_all(s):
    s.at(0, policy(), node("n1", named={"seats": 2}))
    timing = {"not_before": when(100), "lease": "1h", "reserve": True}
    s.at(1, manifest("mpi", count=2, gang=True, named={"seats": 1}, **timing))
    shared = policy("2")
    shared["regions"][HOME] |= {"named": {"seats": 1}}
    s.at(2, shared)
    assert s.at(100).of("allocation") == []


def test_a_reserved_gang_whose_node_has_left_the_region_starts_no_part_of_it(s):
    s.at(0, policy(), node("n1"), node("n2"))
    s.at(1, manifest("mpi", 8, count=2, gang=True, not_before=when(100), lease="1h", reserve=True))
    s.at(2, node("n2", region=OHIO))
    assert s.at(100).of("allocation") == []
    assert len(s.at(200, node("n3")).of("allocation")) == 2
