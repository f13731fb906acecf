"""Changes of several moves, and the rules that bind them."""

from collections import Counter

from tests.adapting.test_moves import movable, moves
from tests.kit import HOUR, MINUTE, complete, manifest, node, offer, policy


def one_by_one(s, *manifests):
    """Each in a round of its own, so that they are not packed together on arrival."""
    for n, work in enumerate(manifests):
        s.at(2 + n, work)


def in_use(s):
    hosts = [host for host in s.cell.state.hosts.values() if host.work]
    return Counter(host.name if host.rented_ms is None else host.machine.instance_type for host in hosts)


def test_work_is_gathered_on_a_machine_that_pays_only_when_it_is_full(s):
    s.at(1, offer("one", 1.2, 16, gpu=1), offer("four", 3.9, 48, gpu=4))
    one_by_one(s, *(movable(f"w{n}", 12, gpu=1) for n in range(3)))
    assert not moves(s.at(HOUR))
    s.at(HOUR + 1, movable("w3", 12, gpu=1))
    assert sorted(move["gpus"] for move in moves(s.at(2 * HOUR))) == [[0], [1], [2], [3]]
    assert in_use(s) == {"four": 1}


def test_parts_of_gpus_are_not_summed_across_devices(s):
    s.at(1, offer("one", 1.0, gpu=1))
    one_by_one(s, *(movable(f"w{n}", 1, gpu=0.6) for n in range(3)))
    s.at(10, offer("two", 1.2, gpu=2))
    s.at(HOUR)
    assert in_use(s) == {"one": 1, "two": 1}


def test_an_instance_shrinks_with_its_work(s):
    s.at(1, offer("big", 1.0, 16), offer("small", 0.3, 4), *(movable(f"w{n}", 4) for n in range(4)))
    s.at(2, *(complete(f"w{n}") for n in range(3)))
    s.at(HOUR)
    assert in_use(s) == {"small": 1}


def test_a_node_that_costs_money_to_run_is_emptied(s):
    s.at(1, *(node(name, cost_per_hour=1) for name in "ab"), *(movable(f"w{n}", 4) for n in range(4)))
    first = {host: name for name, host in s.decisions.hosts().items()}
    s.at(2, *map(complete, first.values()))
    assert [move["cause"] for move in moves(s.at(HOUR))] == ["consolidation"]
    assert len(in_use(s)) == 1


def test_a_node_goes_to_an_isolated_tenant_only_after_the_others_have_left(s):
    offers = [offer("spot", 0.1, purchase="spot"), offer("full", 1.0)]
    s.at(1, policy(tenants={"bank": {"isolated": True}}), node("n1"), *offers)
    one_by_one(s, movable("batch", 2, interruptible=True), movable("ledger", 2, tenant="bank"))
    out, back = moves(s.at(HOUR))
    assert (out["cause"], back["workload"], back["host"]) == ("makes_room", "ledger", "n1")
    assert back["time"] >= s.decisions.of("release")[0]["time"]


def test_only_tenants_that_may_share_are_put_together(s):
    tenants = {"a": {"isolated": True, "shares_with": ["b"]}, "b": {}}
    s.at(1, policy(tenants=tenants), offer("small", 1.0, 2))
    one_by_one(s, movable("w", 2, tenant="a"), movable("w", 2, tenant="c"))
    s.at(10, offer("big", 1.1))
    assert not moves(s.at(HOUR))
    s.at(HOUR + 1, complete("w", "c"), offer("big", 1.1, limit=0), movable("w", 2, tenant="b"))
    s.at(HOUR + 2, offer("big", 1.1))
    s.at(2 * HOUR)
    assert in_use(s) == {"big": 1}


def test_replicas_that_are_spread_move_and_stay_apart(s):
    s.at(1, offer("dear", 1.0), movable("web", 1, count=3, spread={"over": "host", "max": 1}))
    s.at(2, offer("cheap", 0.2))
    assert len(moves(s.at(HOUR))) == 3
    assert in_use(s) == {"cheap": 3}


def test_a_ceiling_keeps_its_own_workload_back_and_no_other(s):
    s.at(1, offer("small", 1.0, 2))
    one_by_one(s, movable("capped", 2, max_cost_per_hour=1), *(movable(f"w{n}", 2) for n in range(3)))
    s.at(10, offer("big", 1.5, 6))
    assert {move["workload"] for move in moves(s.at(HOUR))} == {"w0", "w1", "w2"}


def test_a_budget_has_to_hold_all_the_second_copies(s):
    budgets = {"rich": {"budget": {"dollars": 1000}}, "poor": {"budget": {"dollars": 45}}}
    isolated = {name: rules | {"isolated": True} for name, rules in budgets.items()}
    s.at(1, policy(tenants=isolated), offer("small", 1.0, 2))
    one_by_one(s, *(movable(f"w{n}", 2, tenant=name, lease="10h") for name in budgets for n in range(3)))
    s.at(10, offer("big", 1.5, 6))
    assert [move["tenant"] for move in moves(s.at(HOUR))] == ["rich"] * 3


def test_no_more_is_rented_than_an_offer_has(s):
    s.at(1, offer("dear", 1.0), *(movable(f"w{n}") for n in range(5)))
    s.at(2, offer("cheap", 0.1, limit=2))
    assert len(moves(s.at(MINUTE))) == 2
    assert not moves(s.at(HOUR))


def test_a_small_saving_is_taken_once_things_have_settled(s):
    s.at(1, offer("a", 1.0), movable("web"))
    s.at(2, offer("b", 0.945))
    assert not moves(s.at(HOUR))
    assert len(moves(s.at(24 * HOUR))) == 1


def test_a_fleet_at_rest_follows_a_new_price_within_ten_minutes(s):
    s.at(1, offer("dear", 1.0), movable("web"))
    s.at(3 * HOUR + 1, offer("cheap", 0.1))
    assert not moves(s.at(3 * HOUR + 9 * MINUTE))
    assert len(moves(s.at(3 * HOUR + 10 * MINUTE))) == 1


def test_the_one_free_node_of_a_large_fleet_is_found(s):
    s.at(1, offer("m", 1.0), *(node(f"n{n}") for n in range(400)), manifest("fixed", 8, count=400))
    s.at(2, movable("web"))
    s.at(3, node("new"))
    assert s.at(MINUTE).hosts() == {"web": "new"}


def test_an_instance_with_seventy_workloads_returns_to_a_node(s):
    s.at(1, offer("big", 4.0, 96, "384Gi"), *(movable(f"w{n}", 1) for n in range(70)))
    s.at(2, node("n1", 96, "384Gi"))
    s.at(3 * HOUR)
    assert in_use(s) == {"n1": 1}
