"""Moves that count on commitments, licences and reserved instances."""

from collections import Counter

import pytest

from tests.adapting.test_moves import movable, moves
from tests.adapting.test_regrouping import in_use, one_by_one
from tests.kit import (
    HOUR,
    complete,
    manifest,
    node,
    offer,
    policy,
)


def windows(name, price, cpu=8):
    return offer(name, price, cpu, region="azure/westeurope", os="windows", licence_included=False)


def licences(cores):
    return policy(pricing={"hybrid_benefit_cores": cores})


def committed(per_hour):
    return policy(pricing={"commitments": {"aws": {"per_hour": per_hour}}})


def test_moves_take_no_more_licences_than_are_owned(s):
    s.at(1, policy(), windows("dear", 2.0), *(movable(f"w{n}", os="windows") for n in range(3)))
    s.at(2, licences(8), windows("cheap", 0.4))
    assert Counter(d.get("hybrid_benefit", False) for d in s.at(HOUR).of("provision")) == {True: 1, False: 2}
    assert in_use(s) == {"cheap": 3}


def test_a_licence_that_comes_free_is_taken_by_a_move(s):
    s.at(1, licences(8), windows("m", 0.4))
    one_by_one(s, manifest("first", 8, os="windows"), movable("second", os="windows"))
    assert not moves(s.at(HOUR))
    s.at(HOUR + 1, complete("first"))
    made = s.at(3 * HOUR)
    assert [move["workload"] for move in moves(made)] == ["second"]
    assert [(d["hybrid_benefit"], d["price_per_hour"]) for d in made.of("provision")] == [(True, 0.4)]


def test_new_reserved_instances_are_filled_and_not_left_for_a_cheap_offer(s):
    s.at(1, offer("m", 1.0), *(movable(f"w{n}") for n in range(3)))
    s.at(2, offer("prepaid", 0.6, purchase="reserved", limit=2))
    s.at(HOUR, offer("cheap", 0.2))
    s.at(2 * HOUR)
    assert in_use(s) == {"prepaid": 2, "cheap": 1}
    assert len(moves(s.decisions)) == 3


def test_work_that_a_commitment_pays_for_stays(s):
    s.at(1, committed(2), offer("m", 1.0), movable("a"), movable("b"))
    s.at(2, offer("spot", 0.1, region="gcp/europe-west3"), node("n1", cost_per_hour=0.1))
    assert not moves(s.at(3 * HOUR))


@pytest.mark.parametrize("place", ["offer", "nodes"])
def test_only_the_work_beyond_a_commitment_leaves_it(s, place):
    s.at(1, committed(4), offer("m", 1.0), *(movable(f"w{n}") for n in range(5)))
    nodes = [node(f"n{n}", cost_per_hour=0.3) for n in range(5)]
    s.at(2, *(nodes if place == "nodes" else [offer("g", 0.5, region="gcp/europe-west3")]))
    assert len(moves(s.at(3 * HOUR))) == 1


def test_one_free_place_under_a_commitment_draws_one_move(s):
    offers = [offer("m", 1.0), offer("spot", 0.4, purchase="spot")]
    s.at(1, committed(10), *offers, *(movable(f"w{n}", interruptible=True) for n in range(20)))
    covered = next(d["host"] for d in s.decisions.of("provision") if d["purchase"] == "on_demand")
    s.at(2, complete(next(name for name, host in s.decisions.hosts().items() if host == covered)))
    assert len(moves(s.at(HOUR))) == 1


def test_a_move_counts_on_the_commitment_that_it_frees(s):
    s.at(1, committed(1), offer("dear", 1.6), movable("web"))
    s.at(2, offer("cheap", 0.8))
    s.at(12 * HOUR)
    assert in_use(s) == {"cheap": 1}


def test_too_few_licences_do_not_stop_a_move_that_pays_without_any(s):
    s.at(1, licences(8), windows("big", 5.0, 16), *(movable(name, os="windows") for name in "ab"))
    s.at(2, windows("small", 0.4))
    s.at(3 * HOUR)
    assert in_use(s) == {"small": 2}


def test_a_reserved_instance_goes_to_the_work_that_it_was_cleared_for(s):
    offers = [offer("prepaid", 0.5, purchase="reserved", limit=1), offer("spot", 0.1, purchase="spot")]
    s.at(1, *offers, offer("m", 1.0), movable("batch", interruptible=True))
    s.at(2, movable("web"))
    assert [move["workload"] for move in moves(s.at(HOUR))] == ["batch", "web"]
