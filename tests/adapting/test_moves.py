import pytest

from hcrs_streams.events.codec import InvalidEvent, validate
from tests.kit import (
    FRANKFURT,
    HOME,
    HOUR,
    MINUTE,
    OHIO,
    complete,
    egress,
    execution,
    instance,
    latency,
    manifest,
    node,
    offer,
    policy,
    renew,
    when,
)


def movable(name, cpu=8, **fields):
    return manifest(name, cpu, movable=True, **fields)


def moves(decisions):
    return [d for d in decisions.of("allocation") if "replaces" in d]


def begin_move(s, *reports, **fields):
    """A workload on a dear instance, which is being moved to a cheap one at second 600."""
    old = s.at(1, offer("dear", 1.0), movable("web", **fields)).one("allocation")
    s.at(2, *(report(old) for report in reports))
    s.at(590, offer("cheap", 0.4))
    new = s.at(600).one("allocation")
    s.reload()
    return old, new


def test_a_move_is_made_before_it_is_broken_and_keeps_its_lease(s):
    old, new = begin_move(s, lease="4h")
    assert (new["replaces"], new["expires"], new["time"]) == (old["id"], old["expires"], when(600))
    assert s.at(659) == []
    made = s.at(660)
    assert made.brief() == ["release web moved", f"deprovision {old['host']}"]
    assert (made[0]["allocation"], made[0]["replaced_by"]) == (old["id"], new["id"])
    assert s.at(5 * HOUR).one("release")["time"] == old["expires"]


def test_work_that_is_not_movable_stays(s):
    s.at(1, offer("dear", 1.0), manifest("web", 8), movable("mpi", count=2, gang=True))
    assert s.at(400, offer("cheap", 0.1)) + s.at(HOUR) == []


def started(allocation):
    return execution(allocation, "started")


def test_where_an_agent_runs_it_the_old_copy_waits_for_the_new_one(s):
    _, new = begin_move(s, started)
    assert s.at(800) == []
    assert s.at(801, started(new)) + s.at(802) != []
    assert s.decisions.one("release")["reason"] == "moved"


@pytest.mark.parametrize(
    ("report", "reason"),
    [
        (None, "abandoned"),
        (lambda new: execution(new, "refused"), "abandoned"),
        (lambda new: execution(new, "exited", exit_code=1), "abandoned"),
        (lambda new: instance(new["host"], "failed"), "host_lost"),
    ],
)
def test_a_new_copy_that_fails_leaves_the_old_one_running(s, report, reason):
    old, new = begin_move(s, started)
    made = s.at(700, report(new)) if report else s.at(1200)
    release, renewal = made.one("release"), made.one("renewal")
    assert (release["allocation"], release["reason"], release["resumes"]) == (new["id"], reason, old["id"])
    assert (renewal["allocation"], renewal["host"]) == (old["id"], old["host"])
    assert s.cell.state.workloads["acme/web"].host.name == old["host"]


@pytest.mark.parametrize(
    "end",
    [
        lambda old, new: complete("web"),
        *(lambda *both, n=n: execution(both[n], "exited", exit_code=0) for n in (0, 1)),
    ],
)
def test_work_that_ends_during_its_move_leaves_both_places(s, end):
    made = s.at(610, end(*begin_move(s, started)))
    assert made.of("release").brief() == ["release web moved", "release web completed"]
    assert not s.cell.state.workloads


def test_losing_the_old_host_or_renewing_does_not_disturb_a_move(s):
    old, new = begin_move(s, lease="4h")
    assert s.at(605, renew("web", "9h")).one("renewal")["allocation"] == new["id"]
    assert s.at(610, instance(old["host"], "gone")).of("release").brief() == ["release web host_lost"]
    assert s.cell.state.workloads["acme/web"].allocation == new["id"]


def test_a_policy_that_forbids_both_places_evicts_both(s):
    s.at(0, policy())
    begin_move(s)
    made = s.at(610, policy("2", tenants={"acme": {"classifications": "Restricted"}}))
    assert [d["reason"] for d in made.of("release")] == ["policy_changed"] * 2
    assert made.one("pending")["reason"] == "provider"


def test_work_can_be_evicted_from_its_new_host_as_soon_as_it_has_arrived(s):
    s.at(1, offer("m", 1.0), movable("web"))
    s.at(2, node("n1", labels={"rack": "a"}))
    s.at(70, manifest("urgent", 8, priority=10, node_selector={"rack": "a"}))
    assert s.at(120).hosts()["urgent"] == "n1"


def test_half_empty_instances_are_consolidated(s):
    s.at(1, offer("m", 1.0), *(movable(f"a{n}", 4) for n in range(2)))
    s.at(2, *(movable(f"b{n}", 4) for n in range(2)))
    s.at(3, complete("a0"), complete("b0"))
    assert [move["cause"] for move in moves(s.at(HOUR))] == ["consolidation"]
    assert len(s.cell.state.hosts) == 1


def test_work_returns_to_owned_capacity(s):
    s.at(1, node("n1"), offer("m", 1.0), manifest("first", 8))
    s.at(2, movable("web"))
    s.at(100, complete("first"))
    assert [(move["host"], move["cause"]) for move in moves(s.at(HOUR))] == [("n1", "owned_capacity")]


def test_owned_room_goes_to_the_work_that_is_dearest_to_rent(s):
    offers = [offer("spot", 0.1, purchase="spot"), offer("full", 1.0)]
    s.at(1, node("n1"), *offers, movable("batch", interruptible=True))
    s.at(2, movable("web"))
    made = moves(s.at(HOUR))
    assert [(move["workload"], move["cause"]) for move in made] == [
        ("batch", "makes_room"),
        ("web", "owned_capacity"),
    ]


def test_no_room_is_made_for_work_that_could_not_take_it(s):
    offers = [offer("spot", 0.1, purchase="spot"), offer("full", 1.0)]
    s.at(
        1,
        policy(tenants={"full": {"quota": {"cpu": 8}}}),
        node("n1"),
        *offers,
        movable("batch", interruptible=True),
    )
    s.at(2, movable("web", tenant="full"))
    assert s.at(3 * HOUR) == []


def test_work_stays_after_three_moves_that_failed(s):
    s.at(1, policy(rebalance={"every": "5m"}), offer("dear", 1.0), movable("web"))
    s.at(2, offer("cheap", 0.1))
    for hour in range(5):
        for rented in s.at(hour * HOUR + 310).of("provision"):
            s.at(hour * HOUR + 320, instance(rented["host"], "failed"))
        s.at(hour * HOUR + 330, offer("cheap", 0.1, limit=0))
        s.at(hour * HOUR + HOUR + 1, offer("cheap", 0.1))
    assert len(moves(s.decisions)) == 3


def test_no_move_breaks_residency_however_cheap_the_other_side(s):
    s.at(1, policy(), offer("m", 1.0), movable("eu", classifications="EU-Personal"), movable("free"))
    s.at(2, offer("m", 0.01, region=OHIO), offer("m", 0.01, region="aws/eu-west-2"), node("us", region=OHIO))
    assert {move["workload"] for move in moves(s.at(HOUR))} == {"free"}


def test_a_move_must_pay_for_its_data_and_its_handover(s):
    s.at(
        1,
        offer("m", 1.0),
        egress(FRANKFURT, OHIO, 0.09),
        movable("db", storage="2Ti"),
        movable("brief", lease="7m"),
        movable("web"),
    )
    s.at(2, offer("m", 0.8, region=OHIO))
    assert [(move["workload"], move["cause"]) for move in moves(s.at(HOUR))] == [("web", "cheaper_region")]


def test_prices_that_trade_places_move_nothing_until_one_halves(s):
    s.at(1, offer("a", 1.0), offer("b", 1.01), movable("web"))
    for n in range(1, 101):
        s.at(300 * n + 1, offer("a", 1 + n % 2 / 100), offer("b", 1.01 - n % 2 / 100))
    assert not moves(s.decisions)
    s.at(31_000, offer("b", 0.5))
    assert len(moves(s.at(12 * HOUR))) == 1


def test_the_disruption_budget_and_quotas_bound_moves(s):
    rules = policy(rebalance={"max_moving": 2}, tenants={"full": {"quota": {"cpu": 8}}})
    s.at(1, rules, offer("dear", 1.0), movable("w", tenant="full"), *(movable(f"w{n}") for n in range(5)))
    s.at(2, offer("cheap", 0.1))
    assert [len(moves(s.at(MINUTE * n))) for n in (1, 2, 3, 4)] == [2, 2, 1, 0]


def served(slow, fast=950):
    return {
        "type": "requests",
        "tenant": "acme",
        "workload": "chat",
        "count": fast + slow,
        "latency_ms": {"120": fast, "inf": slow},
    }


def chat_far_from_its_data(s, **fields):
    rules = policy(context_classes={"interactive": {"l99_ms": 120}})
    places = [
        latency(HOME, OHIO, 90),
        latency(HOME, FRANKFURT, 2),
        offer("m", 0.1, region=OHIO),
        offer("m", 0.5),
    ]
    work = manifest("chat", 8, context_class="Interactive", data={"region": HOME}, **fields)
    assert s.at(0, rules, *places, work).one("allocation")["region"] == OHIO


@pytest.mark.parametrize(("slow", "is_moved"), [(50, False), (51, True)])
def test_the_sla_rule_moves_above_five_percent_over_five_minutes(s, slow, is_moved):
    chat_far_from_its_data(s, movable=True)
    for minute in range(1, 5):
        assert s.at(minute * MINUTE, served(slow)) == []
    s.reload()
    made = moves(s.at(5 * MINUTE, served(slow)))
    assert [(move["region"], move["cause"]) for move in made] == [(FRANKFURT, "sla")] * is_moved
    assert not moves(s.at(5 * HOUR))


def test_a_short_spike_or_an_old_one_is_no_breach(s):
    chat_far_from_its_data(s, movable=True)
    for minute in range(1, 20):
        s.at(minute * MINUTE, served(200, 800) if minute % 6 == 0 else served(0, 1000))
    assert not moves(s.decisions)
    assert (s.cell.state.served["interactive"].breaches, s.cell.state.served["interactive"].requests) == (
        600,
        19_000,
    )


@pytest.mark.parametrize("buckets", [{"++inf": 1}, {"nan": 1}, {"-5": 1}, {"120": 1, "inf": 1}])
def test_a_histogram_that_makes_no_sense_is_refused(buckets):
    with pytest.raises(InvalidEvent, match="latency_ms"):
        validate(served(0, 1) | {"latency_ms": buckets})


def test_an_unknown_context_class_is_rejected(s):
    assert s.at(0, manifest("chat", context_class="typo")).brief() == ["rejection chat unknown_context_class"]
