"""Work that is near a dataset or a workload, when that changes."""

import pytest

from hcrs_streams.audit.charges import ChargeMeter
from hcrs_streams.audit.what_if import Changes, what_if
from hcrs_streams.events.codec import validate
from hcrs_streams.plugins.validators import Validators
from tests.adapting.test_datasets import dataset, tier
from tests.adapting.test_validation import GATE, validation
from tests.data.site import Site
from tests.kit import (
    DAY,
    FRANKFURT,
    HOME,
    HOUR,
    OHIO,
    egress,
    hcrs,
    latency,
    manifest,
    node,
    policy,
    read_disk,
    renew,
    tick,
    when,
    write_events,
)

EU = {"classifications": "EU-Personal"}
DPO = {"name": "dpo", "hook": "onPreSchedule", "entry_point": "dpo", "classifications": ["EU-Personal"]}
READS = {"near": {"dataset": "images"}}


def images(**fields):
    return dataset("images", HOME, **fields)


@pytest.fixture
def site(tmp_path):
    made = Site(tmp_path)
    made.settings["regions"][OHIO] = {"copies": str(tmp_path / "ohio")}
    return made


def in_ohio(site):
    return sorted(path.name for path in (site.root / "ohio").rglob("*.txt"))


def test_work_does_not_preempt_the_workload_that_it_is_near(s):
    s.at(0, policy(), node("n1"), manifest("store", 8))
    made = s.at(1, manifest("llm", 8, priority=5, near={"workload": "store"}))
    assert not made.of("release")


def test_a_plugin_for_a_tag_is_asked_about_a_reader_that_came_before_its_dataset(s):
    s.at(0, policy(plugins=[DPO]), node("n1"), manifest("early", **READS))
    made = s.at(1, images(**EU), manifest("late", **READS))
    assert "pending late validation" in made.brief()
    assert made.hosts() == {}
    assert s.at(2, validation(s, "early", plugin="dpo")).hosts() == {"early": "n1"}


def test_a_reader_that_waited_for_its_dataset_needs_no_plugin_if_that_has_no_tag(s):
    made = s.at(0, policy(plugins=[DPO]), node("n1"), manifest("early", **READS))
    assert made.one("pending")["message"] == "waits for its dataset and then the plugins dpo"
    assert s.at(1, validation(s, "early", plugin="dpo")) == []
    assert s.at(2, images()).hosts() == {"early": "n1"}


def test_a_former_copy_leaves_a_place_that_a_new_tag_forbids(s, site):
    s.at(0, policy(), node("n1"), latency(OHIO, HOME, 90), tier(OHIO, "standard", 0.02), images())
    s.at(1, manifest("rag", max_latency_ms=100, **READS)).one("allocation")
    site.run(*s.decisions)
    s.at(2, tier(FRANKFURT, "standard", 0.001), egress(HOME, FRANKFURT, 0), images()).one("drop")
    s.at(3, images(**EU))
    s.at(30 * DAY, tick)
    site.run(*s.decisions)
    assert in_ohio(site) == []


def test_a_reader_does_not_run_on_with_a_copy_that_was_deleted(s, site):
    tiers = tier(OHIO, "standard", 0.001), tier(FRANKFURT, "standard", 0.02)
    s.at(0, policy(), node("n1"), latency(OHIO, HOME, 90), latency(FRANKFURT, HOME, 2), *tiers, images())
    assert (
        s.at(1, manifest("rag", max_latency_ms=100, **READS)).one("allocation")["dataset"]["region"] == OHIO
    )
    site.run(*s.decisions)
    made = s.at(2, images(**EU))
    site.run(*made)
    assert in_ohio(site) == []
    assert made.of("release"), made.brief()


def test_a_version_that_running_work_reads_is_made_though_a_newer_one_came(s, site):
    s.at(0, policy(), node("n1", region=FRANKFURT), tier(FRANKFURT, "standard", 0.02), images())
    assert s.at(1, manifest("train", **READS)).one("allocation")["dataset"]["version"] == "1"
    s.at(2, images(version=2))
    said = site.run(*s.decisions).out
    assert {path.split("/")[3] for path in site.copied()} == {"1", "2"}, said


def test_a_transfer_is_billed_once_however_often_the_lease_is_renewed(s):
    s.at(0, policy(), egress(HOME, FRANKFURT, 0.09), tier(FRANKFURT, "standard", 0.024))
    for n in range(48):
        s.at(n * 1800 + 1, images(lease="1h"))
    assert len(s.decisions.of("materialize")) == 1
    assert s.dollars("storage") < 100 * 0.09 + 1


def test_a_dataset_that_has_grown_is_billed_at_its_size(s):
    s.at(0, policy(), tier(FRANKFURT, "standard", 0.024), dataset(size="1Gi"))
    s.at(1, dataset(size="1000Gi"))
    s.at(730 * HOUR, tick)
    assert s.dollars("storage") == pytest.approx(24, rel=0.01)


def test_lineage_names_the_source_of_a_dataset_that_is_read_there(s, site):
    site.settings["regions"][HOME]["copies"] = str(site.root / "home")
    site.run(*s.at(0, policy(), node("n1"), images(), manifest("train", **READS)))
    (start,) = site.events()
    assert start["inputs"][0]["name"] == str(site.sources / "acme/images/1")


def test_the_tags_of_a_tenant_and_its_dataset_together_stop_no_copy(s, site):
    tags = [f"customer-contract-restriction-{n:02}" for n in range(8)]
    rules = policy(tenants={"acme": {"classifications": tags[:4]}})
    rules["classifications"] |= {tag: {"jurisdictions": ["EU"]} for tag in tags}
    made = s.at(0, rules, tier(FRANKFURT, "standard", 0.02), images(classifications=tags[4:]))
    made.one("materialize")
    site.run(*made)


def test_a_dataset_that_loses_its_last_tier_is_pending(s):
    s.at(0, policy(), tier(OHIO, "standard", 0.02), images())
    made = s.at(1, policy("2", tenants={"acme": EU}))
    assert made.brief() == ["drop policy_changed", "pending no_tier"]


def test_a_timer_does_not_make_work_preempt_the_workload_that_it_is_near(s):
    s.at(0, policy(), node("n1"), manifest("store", 8))
    s.at(1, manifest("llm", 8, priority=5, near={"workload": "store"}, not_before=when(HOUR)))
    assert not s.at(2 * HOUR).of("release")


def test_a_parked_reader_is_put_to_the_plugin_of_its_datasets_new_tag(s):
    s.at(0, policy(plugins=[GATE, DPO]), node("n1"), images(), manifest("rag", **READS))
    validators, asked = Validators(s.cell.state, lambda _: None), set()
    validators._advance = lambda case: asked.update(plugin.name for plugin in case.ahead)
    validators.look()
    s.at(1, images(**EU))
    assert s.at(2, validation(s, "rag")) == []
    validators.look()
    assert asked == {"gate", "dpo"}


def test_a_dataset_is_held_against_its_readers_hosts_alone(s):
    s.at(0, policy(), *(node(f"n{n}") for n in range(20)), manifest("other", 8, count=19))
    s.at(1, images(), manifest("rag", **READS))
    assert len(s.cell.state.hosts_reading("acme/images")) == 1


def test_a_guardrail_denies_a_reader_that_waited_for_its_dataset(s):
    rego = 'package hcrs\n\ndeny contains "too long" if input.lease_seconds > 60\n'
    s.at(0, policy(plugins=[DPO], guardrails={"g": rego}), node("n1"), manifest("early", lease="1h", **READS))
    s.at(1, images())
    assert s.at(2, manifest("late", lease="1h", **READS)).brief() == ["rejection late guardrail"]
    assert s.decisions.hosts() == {}


def test_a_reader_whose_dataset_never_comes_is_rejected_at_its_deadline(s):
    s.at(0, policy(plugins=[DPO]), node("n1"), manifest("rag", lease="1h", deadline=when(2 * HOUR), **READS))
    assert s.at(DAY, tick).brief() == ["rejection rag deadline"]


def test_a_reader_that_will_not_wait_does_not_wait_for_its_dataset(s):
    s.at(0, policy(plugins=[DPO]), node("n1"), manifest("rag", max_wait=0, **READS))
    s.at(DAY, tick)
    assert s.decisions.of("rejection")


def test_a_readers_max_wait_counts_from_its_not_before(s):
    s.at(0, policy(plugins=[DPO]), node("n1"), manifest("rag", not_before=when(DAY), max_wait="1h", **READS))
    s.at(12 * HOUR, images())
    s.at(DAY)
    assert s.decisions.hosts() == {"rag": "n1"}, s.decisions.brief()


def test_renewing_a_dataset_does_not_ask_about_its_readers_again(s):
    s.at(0, policy(plugins=[GATE]), node("n1"), images(lease="1h"), manifest("rag", **READS))
    validators, asked = Validators(s.cell.state, lambda _: None), []
    validators._advance = asked.append
    for n in range(10):
        validators.look()
        s.at(n + 1, images(lease="1h"))
    assert len(asked) == 1


def test_no_reader_is_given_a_copy_that_the_rounds_policy_forbids(s):
    tiers = tier(OHIO, "standard", 0.001), tier(FRANKFURT, "standard", 0.02)
    s.at(0, policy(), node("n1"), latency(OHIO, HOME, 90), latency(FRANKFURT, HOME, 2), *tiers, images())
    rag = manifest("rag", max_latency_ms=100, lease="1h", **READS)
    made = s.at(1, policy("2", tenants={"acme": EU}), rag, renew("rag", "2h"))
    assert made.of("allocation")[-1]["dataset"]["region"] == FRANKFURT, made.brief()


def test_the_rest_of_a_minimum_stay_is_billed_at_the_size_of_the_old_copy(s):
    s.at(0, policy(), tier(FRANKFURT, "cold", 0.01, minimum_stay="90d"), egress(HOME, FRANKFURT, 0))
    s.at(0, images(size="1Gi"))
    s.at(1, images(size="10000Gi", version=2))
    assert s.dollars("storage") < 1


def test_the_rest_of_a_minimum_stay_is_reported_in_the_old_place(s):
    s.at(0, policy(), tier(OHIO, "cold", 0.001, minimum_stay="90d"), egress(HOME, FRANKFURT, 0))
    s.at(1, images(size="10000Gi"))
    s.at(2, tier(FRANKFURT, "standard", 0.02), images(size="10000Gi", **EU))
    charges = []
    meter = ChargeMeter(0, lambda _, some: charges.extend(some))
    read_disk(lambda source: meter.replay(source.commits()), s.disk)
    meter.finish()
    assert sum(charge.usd for charge in charges if charge.item.region == FRANKFURT) < 1


def test_a_superseded_version_is_copied_from_its_own_source(s, site):
    site.settings["regions"][OHIO]["sources"] = str(site.root / "new")
    (site.root / "new/acme/images").mkdir(parents=True)
    (site.sources / "acme/images/2").rename(site.root / "new/acme/images/2")
    s.at(0, policy(), node("n1", region=FRANKFURT), tier(FRANKFURT, "standard", 0.02), images())
    s.at(1, manifest("train", **READS))
    s.at(2, images(version=2) | {"region": OHIO})
    site.run(*s.decisions)
    assert {path.split("/")[3] for path in site.copied()} == {"1", "2"}


def test_what_if_lets_a_new_plugin_allow_a_reader_that_came_before_its_dataset(s):
    s.at(0, policy(), node("n1"), manifest("early", **READS))
    s.at(10, images(**EU), manifest("late", **READS))
    s.at(HOUR, tick)
    given = validate(policy(plugins=[DPO]))
    found = read_disk(lambda source: what_if([source], Changes({(given.type, given.key): given})), s.disk)
    assert (found.recorded.served, found.what_if.served) == (2, 2)


def test_plan_answers_for_a_reader_whose_dataset_is_not_declared(tmp_path):
    events = write_events(tmp_path / "e.jsonl", policy(plugins=[DPO]), node("n1"), manifest("rag", **READS))
    outcome = hcrs("plan", events)
    assert "acme/rag" in outcome.out, outcome
