import pytest

from tests.kit import (
    DAY,
    FRANKFURT,
    HOME,
    HOUR,
    OHIO,
    hcrs,
    latency,
    manifest,
    ms,
    node,
    offer,
    policy,
    tick,
    when,
)


def tier(region, name, price, **fields):
    return {"type": "storage", "region": region, "tier": name, "price_per_gb_month": price, **fields}


def dataset(name="docs", region=FRANKFURT, **fields):
    return {"type": "dataset", "id": name, "tenant": "acme", "size": "100Gi", "region": region, **fields}


TIERS = [
    tier(FRANKFURT, "standard", 0.024),
    tier(FRANKFURT, "cold", 0.004, read_price_per_gb=0.03, first_byte_ms=50),
    tier(OHIO, "standard", 0.001),
    {"type": "egress", "from": FRANKFURT, "to": OHIO, "price_per_gb": 0.001},
]


def place(decision):
    return decision["region"], decision["tier"]


def test_the_cheapest_compliant_tier_depends_on_how_it_is_read(s):
    s.at(0, policy(), *TIERS)
    eu = {"classifications": "EU-Personal"}
    assert place(s.at(1, dataset("open")).one("materialize")) == (OHIO, "standard")
    assert place(s.at(2, dataset("idle", **eu)).one("materialize")) == (FRANKFURT, "cold")
    assert place(s.at(3, dataset("busy", access={"gb_per_hour": 5}, **eu))[0]) == (FRANKFURT, "standard")
    assert place(s.at(4, dataset("quick", access={"max_first_byte_ms": 10}, **eu))[0]) == (
        FRANKFURT,
        "standard",
    )


def test_a_version_invalidates_and_a_lease_drops(s):
    s.at(0, policy(), *TIERS, dataset(lease="30d"))
    assert s.at(1, dataset(lease="30d")).brief() == ["duplicate already_seen"]
    made = s.at(2, dataset(version=2, lease="30d"))
    assert [(d["type"], d["version"]) for d in made] == [("invalidate", "1"), ("materialize", "2")]
    s.reload()
    drop = s.at(31 * DAY).one("drop")
    assert (drop["time"], drop["reason"], s.cell.state.world.datasets) == (when(30 * DAY + 2), "expired", {})


def test_no_copy_leaves_its_jurisdiction_and_it_says_why_it_waits(s):
    made = s.at(0, policy(), tier(OHIO, "standard", 0.001), dataset(classifications="EU-Personal"))
    assert made.brief() == ["pending no_tier"]
    assert place(s.at(1, tier(FRANKFURT, "standard", 0.5)).one("materialize")) == (FRANKFURT, "standard")
    assert s.at(2, dataset("typo", classifications="EU-Persnal")).brief() == [
        "refusal unknown_classification"
    ]


def test_a_policy_takes_a_copy_and_its_readers_away(s):
    s.at(0, policy(), *TIERS, offer("us", 0.1, region=OHIO), offer("eu", 0.2), dataset())
    assert s.at(1, manifest("rag", near={"dataset": "docs"})).one("allocation")["region"] == OHIO
    made = s.at(2, policy("2", tenants={"acme": {"classifications": "EU-Personal"}}))
    assert (made.one("drop")["region"], made.one("drop")["reason"]) == (OHIO, "policy_changed")
    assert made.one("allocation")["dataset"] == {
        "id": "docs",
        "region": FRANKFURT,
        "tier": "cold",
        "version": "1",
    }


def test_guardrails_bind_copies(s):
    rego = 'package hcrs\n\ndeny_region contains "no" if input.region.name == "aws/us-east-2"\n'
    assert (
        s.at(0, policy(guardrails={"g": rego}), *TIERS, dataset()).one("materialize")["region"] == FRANKFURT
    )


def test_work_near_a_dataset_waits_for_it_and_carries_its_tags(s):
    links = [latency(FRANKFURT, OHIO, 90), latency(FRANKFURT, HOME, 2)]
    s.at(0, policy(), *links, offer("us", 0.1, region=OHIO), node("n1", cost_per_hour=1))
    assert s.at(1, manifest("rag", near={"dataset": "docs"}, max_latency_ms=100)).brief() == [
        "pending rag near"
    ]
    placed = s.at(2, dataset(classifications="EU-Personal")).one("allocation")
    assert (placed["host"], placed["classifications"]) == ("n1", ["EU-Personal"])


def test_tagging_a_dataset_evicts_readers_from_forbidden_places(s):
    s.at(0, policy(), latency(FRANKFURT, OHIO, 90), node("us", region=OHIO), dataset())
    s.at(1, manifest("rag", near={"dataset": "docs"}, max_latency_ms=100)).one("allocation")
    assert s.at(2, dataset(classifications="EU-Personal")).one("release")["reason"] == "policy_changed"


def test_readers_end_with_their_dataset_rather_than_run_on_without_its_tags(s):
    s.at(0, policy(), *TIERS, offer("eu", 0.2), dataset(classifications="EU-Personal", lease="1h"))
    s.at(1, manifest("rag", near={"dataset": "docs"}))
    assert s.at(HOUR).brief()[:3] == ["drop expired", "release rag data_expired", "pending rag near"]


def test_a_copy_is_in_the_bill_and_in_the_report(s, tmp_path):
    rate = s.at(0, policy(), *TIERS, dataset(lease="10h")).one("materialize")["cost_per_hour"]
    s.reload()
    s.at(20 * HOUR, tick)
    assert s.dollars("storage") == pytest.approx(10 * rate)
    assert hcrs("report", "--ledger", s.save(tmp_path / "ledger"), "--out", tmp_path / "report").code == 0
    (row,) = (
        line
        for file in (tmp_path / "report").rglob("*.csv")
        for line in file.read_text().splitlines()
        if "docs" in line
    )
    assert f"{10 * rate:.4f}"[:-1] in row


def test_an_inference_service_follows_its_vector_store(s):
    s.at(0, policy(), offer("us", 0.1, region=OHIO), offer("eu", 0.2))
    near = {"near": {"workload": "store"}}
    made = s.at(1, manifest("llm", 8, **near), manifest("store", 8, classifications="EU-Personal"))
    assert [(d["workload"], d["region"]) for d in made.of("allocation")] == [
        ("store", FRANKFURT),
        ("llm", FRANKFURT),
    ]
    s.reload()
    assert s.at(2, manifest("spy", tenant="other", **near)).brief() == ["pending spy near"]
    assert s.at(3, manifest("second", 8, **near)).one("allocation")["region"] == FRANKFURT


def test_a_forecast_peak_is_prefetched(s):
    s.at(0, policy(), *TIERS, dataset())
    levels = [1, 1, 1, 9, 9, 1, 1, 1]
    s.at(
        1,
        {
            "type": "forecast",
            "series": "io/acme/docs",
            "start_ms": ms(0),
            "low": levels,
            "mean": levels,
            "high": levels,
        },
    )
    s.reload()
    assert s.at(9 * HOUR).one("prefetch")["time"] == when(3 * HOUR - 900)


def test_an_outage_may_pass_both_the_prefetch_and_the_end_of_a_dataset(s):
    levels = [1, 1, 1, 9, 9, 1, 1, 1]
    forecast = {"type": "forecast", "series": "io/acme/docs", "start_ms": ms(0)}
    s.at(0, policy(), *TIERS, dataset(lease="3h"))
    s.at(1, forecast | dict.fromkeys(("low", "mean", "high"), levels))
    s.restart()
    s.at(3 * HOUR + 1, tick, takeover=True)
    assert s.at(3 * HOUR + 2).one("drop")["reason"] == "expired"
