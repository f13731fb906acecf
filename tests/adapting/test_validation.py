from tests.kit import (
    HOME,
    HOUR,
    complete,
    manifest,
    node,
    policy,
    renew,
    when,
)

GATE = {"name": "gate", "hook": "onPreSchedule", "entry_point": "gate", "tenants": ["acme"]}


def validation(s, name, allow=True, plugin="gate", **changes):
    fingerprint = s.cell.state.parked[f"acme/{name}"].given.event.fingerprint
    verdicts = [{"plugin": plugin, "allow": allow, "message": "closed for audit"}]
    return {
        "type": "validation",
        "tenant": "acme",
        "id": name,
        "fingerprint": fingerprint,
        "verdicts": verdicts,
        **changes,
    }


def test_only_covered_work_waits_and_it_survives_a_restart(s):
    made = s.at(0, policy(plugins=[GATE]), node("n1"), manifest("a"), manifest("b", tenant="other"))
    assert made.brief() == ["pending a validation", "allocation b"]
    s.restart()
    s.reload()
    assert s.at(1, manifest("a")).brief() == ["duplicate a already_seen"]
    answer = validation(s, "a", lease="90s", data={"region": HOME})
    assert s.at(2, answer).one("allocation")["expires"] == when(92)
    assert s.at(3, answer, manifest("a")).brief() == ["duplicate a already_seen"]


def test_a_renewal_cannot_outdo_a_lease_module(s):
    s.at(0, policy(plugins=[GATE | {"hook": "lease"}]), node("n1"), manifest("a"))
    s.at(1, validation(s, "a", lease="10m"))
    assert s.at(2, renew("a", "11m"), renew("a", "10m")).brief() == ["refusal a lease_module", "renewal a"]


def test_a_denial_is_final(s):
    s.at(0, policy(plugins=[GATE]), node("n1"), manifest("a"))
    assert s.at(1, validation(s, "a", allow=False)).one("rejection")["message"] == "gate: closed for audit"
    assert s.at(2, manifest("a")).brief() == ["duplicate a already_ended"]


def test_the_yes_of_another_plugin_lets_nothing_through(s):
    s.at(0, policy(plugins=[GATE]), node("n1"), manifest("a"))
    assert s.at(1, validation(s, "a", plugin="former")) == []


def test_it_can_be_withdrawn_time_out_or_be_freed_by_a_policy(s):
    s.at(0, policy(plugins=[GATE]), node("n1"), manifest("a"), manifest("b", max_wait="10s"), manifest("c"))
    assert s.at(20, complete("a")).brief() == ["rejection b max_wait", "rejection a withdrawn"]
    assert s.at(30, policy("2")).hosts() == {"c": "n1"}


def test_guardrails_judge_what_the_plugins_made_of_it(s):
    rego = 'package hcrs\n\ndeny contains "too long" if input.lease_seconds > 60\n'
    s.at(0, policy(plugins=[GATE], guardrails={"short": rego}), node("n1"), manifest("a"), manifest("b"))
    made = s.at(1, validation(s, "a", lease="1h"), validation(s, "b", lease="1m"))
    assert made.brief() == ["rejection a guardrail", "allocation b"]


def test_a_lease_that_a_plugin_made_too_long_for_the_deadline_reserves_nothing(s):
    timing = {"not_before": when(HOUR), "deadline": when(2 * HOUR), "lease": "30m", "reserve": True}
    s.at(0, policy(plugins=[GATE | {"hook": "lease"}]), node("n1"), manifest("a", **timing))
    assert s.at(1, validation(s, "a", lease="90m")).brief() == ["rejection a deadline"]
