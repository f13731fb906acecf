from tests.adapting.test_moves import movable, moves
from tests.adapting.test_regrouping import one_by_one
from tests.kit import (
    DAY,
    FRANKFURT,
    HOUR,
    OHIO,
    complete,
    manifest,
    node,
    offer,
    policy,
    tick,
    when,
)


def approve(recommendation):
    return {"type": "approve", "id": recommendation["id"], "request_id": "op-1"}


def test_a_purchase_waits_for_its_approval(s):
    s.at(0, policy(advisory="purchases"), offer("small", 0.2, 4), offer("big", 0.3), node("n1", 1))
    made = s.at(1, manifest("a", 4), manifest("b", 4), manifest("owned"))
    assert made.hosts() == {"owned": "n1"}
    assert {d["reason"] for d in made.of("pending")} == {"approval"}
    advice = made.one("recommendation")
    assert (advice["action"], advice["cost_per_hour"], round(advice["saving_per_hour"], 2)) == (
        "purchases",
        0.3,
        0.1,
    )
    s.reload()
    made = s.at(60, approve(advice))
    assert (made.rented(), len(made.of("allocation"))) == (["big"], 2)
    assert {(d["request_id"], d["recommendation"]) for d in made} == {("op-1", advice["id"])}
    assert s.at(61, approve(advice)).brief() == ["refusal unknown_recommendation"]
    assert not s.at(62, manifest("c", 4)).of("provision")


def test_a_recommendation_expires_is_made_again_and_can_be_outdated(s):
    first = s.at(1, policy(advisory="purchases"), offer("m", 0.3, limit=1), manifest("a")).one(
        "recommendation"
    )
    second = s.at(1.5 * HOUR).one("recommendation")
    assert s.at(1.5 * HOUR + 1, approve(first)).brief() == ["refusal unknown_recommendation"]
    assert s.at(1.5 * HOUR + 2, complete("a"), approve(second)).brief()[-1] == "refusal outdated"


def test_a_move_is_recommended_once_with_its_saving(s):
    s.at(1, policy(advisory="moves"), offer("dear", 1.0), manifest("web", 8, movable=True))
    s.at(2, offer("cheap", 0.4))
    advice = s.at(HOUR / 2).one("recommendation")
    assert 0.55 < advice["saving_per_hour"] < 0.6
    assert "a new cheap" in advice["message"]
    assert s.at(HOUR / 2 + 1, approve(advice)).one("allocation")["replaces"]


def test_only_the_better_of_two_opposite_moves_is_recommended(s):
    s.at(1, policy(advisory="moves"), offer("dear", 1.0), manifest("a", 4, movable=True), manifest("fill", 4))
    s.at(2, offer("cheap", 0.2, limit=1), manifest("b", 4, movable=True))
    s.at(3, complete("fill"))
    assert s.at(HOUR / 2).one("recommendation")["message"].startswith("move acme/a to")


def test_a_return_to_owned_capacity_can_be_approved(s):
    s.at(1, policy(advisory="moves"), offer("m", 1.0), manifest("web", 8, movable=True))
    s.at(2, node("rack 1"))
    advice = s.at(HOUR / 2).one("recommendation")
    assert s.at(HOUR / 2 + 1, approve(advice)).hosts() == {"web": "rack 1"}


def test_a_switch_waits_for_its_approval(s):
    rules = policy(advisory="switches", os_balance={"windows": 1})
    advice = s.at(1, rules, node("n1", bootable_os=["linux", "windows"])).one("recommendation")
    assert s.at(HOUR / 2) == []
    assert s.at(HOUR / 2 + 1, approve(advice)).one("reprovision")["os"] == "windows"


def test_a_fresh_recommendation_can_be_approved(s):
    small = (movable(f"w{n}", 1) for n in range(20))
    s.at(1, policy(advisory="moves"), node("n1", 20), offer("a", 10.0, 64), *small)
    s.at(2, movable("big", 64))
    s.at(3, offer("b", 9.2, 64))
    advice = s.at(60).one("recommendation")
    assert s.at(61, approve(advice)).brief()[-1] == "allocation big"


def test_the_last_of_an_offer_is_recommended_once(s):
    s.at(1, policy(advisory="moves"), offer("dear", 1.0), *(movable(f"w{n}") for n in range(5)))
    s.at(2, offer("cheap", 0.1, limit=1))
    assert len(s.at(600).of("recommendation")) == 1


def test_an_approval_moves_no_work_that_others_have_come_near(s):
    s.at(1, policy(advisory="moves"), offer("dear", 1.0), movable("db"))
    s.at(2, offer("cheap", 0.1, region=OHIO))
    advice = s.at(60).one("recommendation")
    s.at(70, manifest("app", near={"workload": "db"})).one("allocation")
    assert not moves(s.at(80, approve(advice)))


def test_an_approval_rents_about_what_was_recommended(s):
    s.at(1, policy(advisory="purchases"), offer("m", 1.0), manifest("a", 8)).one("recommendation")
    s.at(2, *(manifest(f"b{n}", 8) for n in range(200)))
    (listed,) = s.cell.state.recommendations.values()
    rented = s.at(3, approve(listed)).of("provision")
    assert sum(d["price_per_hour"] for d in rented) == listed["cost_per_hour"] == 1
    assert s.decisions.of("recommendation")[-1]["count"] == 200


def test_a_purchase_that_has_become_dearer_is_recommended_anew(s):
    advice = s.at(1, policy(advisory="purchases"), offer("m", 1.0), manifest("a", 8)).one("recommendation")
    made = s.at(2, offer("m", 3.0), approve(advice))
    assert (made.one("refusal")["reason"], made.one("recommendation")["cost_per_hour"]) == ("outdated", 3)


def test_a_purchase_for_a_spread_states_its_cost(s):
    work = manifest("a", 1, count=8, spread="host")
    advice = s.at(1, policy(advisory="purchases"), offer("m", 1.0), work).one("recommendation")
    assert len(s.at(2, approve(advice)).of("provision")) == advice["cost_per_hour"]


def test_a_purchase_counts_only_what_the_quota_allows(s):
    rules = policy(advisory="purchases", tenants={"acme": {"quota": {"cpu": 16}}})
    advice = s.at(1, rules, offer("m", 1.0), manifest("a", 8, count=50)).one("recommendation")
    assert len(s.at(2, approve(advice)).of("provision")) == advice["cost_per_hour"]


def test_work_with_a_deadline_that_waits_for_approval_has_something_to_approve(s):
    work = manifest("a", 8, lease="1h", deadline=when(12 * HOUR))
    advice = s.at(1, policy(advisory="purchases"), offer("m", 1.0), work).one("recommendation")
    assert s.at(2, approve(advice)).rented() == ["m"]


def test_an_expired_purchase_is_recommended_again_at_once(s):
    s.at(1, policy(advisory="purchases"), offer("m", 1.0), manifest("a", 8)).one("recommendation")
    s.at(1.9 * HOUR).one("recommendation")


def test_a_switch_that_is_no_longer_wanted_is_outdated(s):
    rules = policy(advisory="switches", os_balance={"follow": {"pending_workload": 1, "current_activity": 1}})
    nodes = (node(f"n{n}", bootable_os=["linux", "windows"]) for n in range(2))
    s.at(1, rules, *nodes, manifest("win", 8, os="windows"))
    advice = s.decisions.of("recommendation")[0]
    s.at(600, complete("win"), manifest("lin", 8, count=4))
    assert s.at(1200, approve(advice)).brief() == ["refusal outdated"]


def test_an_open_recommendation_to_buy_holds_up_no_free_move(s):
    pricing = {"commitments": {"aws": {"per_hour": 0.01}}}
    s.at(1, policy(pricing=pricing), offer("dear", 1.0), offer("arm", 1.0, arch="arm64"))
    one_by_one(s, movable("a"), movable("b", arch="arm64"))
    s.at(10, policy("2", pricing=pricing, advisory=["purchases"]), offer("cheap", 0.2))
    s.at(600).one("recommendation")
    s.at(601, node("n1", arch="arm64"))
    assert [move["workload"] for move in moves(s.at(1800))] == ["b"]


def test_a_purchase_is_recommended_for_as_many_as_the_budget_pays_for(s):
    rules = policy(advisory="purchases", tenants={"acme": {"budget": {"dollars": 10, "period": "30d"}}})
    made = s.at(1, rules, offer("m", 1.0), manifest("a", 8, lease="1h", count=50))
    assert made.of("pending")[0]["reason"] == "approval"
    s.at(DAY, tick)
    assert s.decisions.of("recommendation")


def test_a_purchase_for_work_that_shares_a_sites_licences_states_its_cost(s):
    rules = policy(advisory="purchases")
    rules["regions"][FRANKFURT]["named"] = {"matlab": 2}
    work = manifest("a", 1, count=50, named={"matlab": 1})
    advice = s.at(1, rules, offer("m", 1.0), work).one("recommendation")
    assert len(s.at(2, approve(advice)).of("provision")) == advice["cost_per_hour"]


def test_an_approved_spread_costs_about_what_was_recommended(s):
    offers = offer("m", 1.0, zone="a"), offer("m", 1.0, zone="b")
    work = manifest("a", 8, count=2, spread="zone")
    advice = s.at(1, policy(advisory="purchases"), *offers, work).one("recommendation")
    rented = s.at(2, offer("m", 50.0, zone="b"), approve(advice)).of("provision")
    assert sum(d["price_per_hour"] for d in rented) <= 1.1 * advice["cost_per_hour"]


def test_work_that_awaits_approval_takes_spare_room_on_an_approved_instance(s):
    made = s.at(0, policy(advisory="purchases"), offer("m", 0.4), manifest("a", 2), manifest("b", 1))
    first, second = made.of("recommendation")
    s.at(10, approve(first))
    s.at(20, approve(second))
    s.at(10 * HOUR, tick)
    assert s.decisions.hosts().keys() == {"a", "b"}


def test_work_that_awaits_approval_evicts_once_that_is_enough(s):
    s.at(
        0,
        policy(advisory="purchases"),
        node("n1"),
        offer("m", 0.4),
        manifest("low", 4),
        manifest("peer", 4, priority=9),
    )
    assert s.at(1, manifest("urgent", 8, priority=9)).one("pending")["reason"] == "approval"
    assert s.at(2, complete("peer")).hosts() == {"urgent": "n1"}


def test_room_is_held_for_work_that_awaits_approval(s):
    s.at(0, policy(advisory="purchases"), node("n1"), offer("m", 0.4))
    for second in range(10, 600, 10):
        large = [manifest("large", 8, lease="1h")] * (second == 70)
        s.at(second, manifest(f"small-{second}", lease=60), *large)
    assert "large" in s.decisions.hosts()
