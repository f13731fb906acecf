"""The facts that placements are checked against: policy, links, offers, hosts and tenants' use."""

from collections import Counter
from dataclasses import dataclass, field

from hcrs_streams.events.codec import Input, Spec
from hcrs_streams.events.models import CPU, GPU, MEMORY, NOTHING, Offer, OfferKey, Vector
from hcrs_streams.events.policy import Classification, Policy, RegionFacts, TenantRules
from hcrs_streams.events.reasons import Rule
from hcrs_streams.forecast.pools import Pools
from hcrs_streams.policy.accounts import Account
from hcrs_streams.policy.catalog import Listing
from hcrs_streams.policy.hosts import Family, Host

_NO_RULES = TenantRules()
_NO_FACTS = RegionFacts()


_MAX_CLASSES = 20_000


@dataclass(slots=True)
class ClassFacts:
    """What the policy and the links make of a class, worked out once. The last three fill as they are asked."""

    priority: int
    # Its tags as the policy spells them; None if the policy lacks one.
    tag_names: list[str] | None
    has_allowance: bool
    refusals: dict[Family, Rule | None] = field(default_factory=dict)
    egress: dict[str, int] = field(default_factory=dict)
    data_is_outside: bool | None = None


class World:
    def __init__(self, cell: int = 0) -> None:
        self.cell = cell
        self.policy = Policy.model_validate({"type": "policy", "version": "none"})
        self.policy_raw = b""
        self.tags: dict[str, tuple[str, Classification]] = {}
        self.links: dict[tuple[str, str, str], Input] = {}
        self.offers: dict[OfferKey, Input] = {}
        self.hosts: dict[str, Host] = {}
        self.rented: dict[OfferKey, dict[str, Host]] = {}
        self.tenant_use: dict[str, Vector] = {}
        self.site_use: Counter[tuple[str, str]] = Counter()
        self.accounts: dict[str, Account] = {}
        self.capacity: Vector = NOTHING
        # The guardrails' verdicts: the regions open to each class, and this round's denied manifests.
        self.open_regions: dict[str, tuple[str, ...] | None] = {}
        self.denials: dict[str, tuple[str, ...]] = {}
        # Names that machines have used, for regions, labels and countable resources, and labels that selectors have.
        self.regions_seen: set[str] = set()
        self.label_keys: set[str] = set()
        self.selector_keys: frozenset[str] = frozenset()
        self.host_resources: tuple[str, ...] = ()
        self.benefit_cores_used = 0
        # Offers that could not be launched, until when they are left alone.
        self.set_aside: dict[OfferKey, int] = {}
        # Whether anybody says what becomes of instances. If nobody does, they are taken to be ready at once.
        self.hears_instances = False
        self.pools = Pools()
        self.storage: dict[tuple[str, str], Input] = {}
        self.datasets: dict[str, Listing] = {}
        # The regions of the running workloads that others ask to be near.
        self.anchors: dict[str, str] = {}
        # The hourly price of the on-demand instances at each provider, which commitments pay for.
        self.on_demand_rate: Counter[str] = Counter()

        # What follows is derived, and never stored. `version` rises when the policy or a link changes.
        self.version = 0
        self.site_resources: set[str] = set()
        self.isolated: set[str] = set()
        self._facts: dict[str, ClassFacts] = {}
        # The classes of which something was worked out before they had a verdict.
        self._unjudged: set[str] = set()
        self.touched_hosts: dict[str, Host] = {}
        self._unread: dict[str, dict[str, Host]] = {}
        self.touched_offers: dict[OfferKey, None] = {}

    def changed_hosts(self, reader: str) -> list[Host] | None:
        """Those touched since this reader last asked; None if it has to start again from all of them."""
        touched, self.touched_hosts = self.touched_hosts, {}
        mine = self._unread.pop(reader, None)
        for other, unread in list(self._unread.items()):
            unread.update(touched)
            # A reader that has stopped asking must not keep every instance that was ever rented.
            if len(unread) > 2 * len(self.hosts) + 1000:
                del self._unread[other]
        self._unread[reader] = {}
        return None if mine is None else list((mine | touched).values())

    def set_policy(self, given: Input) -> None:
        self.policy, self.policy_raw = given.event, given.raw
        self.tags = {name.lower(): (name, rule) for name, rule in self.policy.classifications.items()}
        self.isolated = {name for name, rules in self.policy.tenants.items() if rules.isolated}
        self.site_resources = {name for facts in self.policy.regions.values() for name in facts.named}
        self.rules_changed()

    def set_link(self, given: Input) -> None:
        self.links[given.type, given.event.source, given.event.target] = given
        self.rules_changed()

    def rules_changed(self) -> None:
        self.version += 1
        self._facts, self._unjudged = {}, set()

    def tenant(self, name: str) -> TenantRules:
        return self.policy.tenants.get(name, _NO_RULES)

    def facts(self, spec: Spec) -> ClassFacts:
        return self._facts.get(spec.key) or self._work_out(spec)

    def _work_out(self, spec: Spec) -> ClassFacts:
        if len(self._facts) >= _MAX_CLASSES:
            self._facts = {}
        rules, tags = self.tenant(spec.tenant), self.tags_of(spec)
        priority = (
            spec.terms.priority
            if rules.max_priority is None
            else min(rules.max_priority, spec.terms.priority)
        )
        names = [self.tags[tag][0] for tag in tags] if self.tags.keys() >= set(tags) else None
        facts = self._facts[spec.key] = ClassFacts(priority, names, bool(rules.quota or rules.budget))
        return facts

    def priority_of(self, spec: Spec) -> int:
        return self.facts(spec).priority

    def dominant_share(self, used: Vector) -> float:
        """The largest share of the fleet's CPU, memory or GPUs."""
        return max(used[d] / (self.capacity[d] or 1) for d in (CPU, MEMORY, GPU))

    def region(self, name: str) -> RegionFacts:
        return self.policy.regions.get(name, _NO_FACTS)

    def uses_site_resource(self, spec: Spec) -> bool:
        return bool(spec.named) and not spec.named.keys().isdisjoint(self.site_resources)

    def site_free(self, region: str, name: str) -> int:
        return max(0, self.region(region).named.get(name, 0) - self.site_use[region, name])

    def tags_of(self, spec: Spec) -> tuple[str, ...]:
        """The manifest's tags, those that the policy adds for its tenant, and its dataset's, in lower case."""
        own, added = spec.terms.classifications, self.tenant(spec.tenant).classifications
        if listing := self.dataset_of(spec):
            added = (*added, *listing.dataset.classifications)
        return tuple(sorted({*own, *added})) if added else own

    def dataset_of(self, spec: Spec) -> Listing | None:
        near = spec.terms.near
        return self.datasets.get(f"{spec.tenant}/{near.dataset}") if near and near.dataset else None

    def guarded_regions(self, spec: Spec) -> tuple[str, ...] | None:
        """The only regions that the guardrails leave a class and its dataset; None if they leave all.

        A class on which they have given no verdict may run nowhere.
        """
        if not self.policy.guardrails:
            return None
        own, listing = self._verdict_on(spec), self.dataset_of(spec)
        if not listing or (theirs := self._verdict_on(listing.spec)) is None:
            return own
        return tuple(region for region in theirs if own is None or region in own)

    def _verdict_on(self, spec: Spec) -> tuple[str, ...] | None:
        if spec.key not in self.open_regions:
            self._unjudged.add(spec.key)
        return self.open_regions.get(spec.key, ())

    def set_verdict(self, key: str, regions: tuple[str, ...] | None) -> None:
        if key in self.open_regions or key in self._unjudged:
            self.rules_changed()
        self.open_regions[key] = regions

    def anchor_of(self, spec: Spec) -> str | None:
        """The region of what the workload asks to be near, if that is anywhere."""
        if (near := spec.terms.near) and near.workload:
            return self.anchors.get(f"{spec.tenant}/{near.workload}")
        return listing.region if (listing := self.dataset_of(spec)) else None

    def home_of(self, spec: Spec) -> str | None:
        """The region from which its round trip is measured."""
        return spec.terms.data.region if spec.terms.data else self.anchor_of(spec)

    def tag_names(self, spec: Spec) -> list[str]:
        """Of work that the policy admits."""
        return self.facts(spec).tag_names or []

    def rtt_us(self, source: str, target: str) -> int | None:
        if source == target:
            return 0
        link = self.links.get(("latency", source, target))
        return int(link.event.rtt_us) if link else None

    def egress_per_gb(self, source: str, target: str) -> int:
        if source == target:
            return 0
        link = self.links.get(("egress", source, target))
        return int(link.event.price_per_gb) if link else self.policy.pricing.egress_per_gb

    def offer_limit(self, offer: Offer) -> int | None:
        """How many instances this cell may hold at once, once the offer is not set aside."""
        return offer.limit if offer.limit is None or offer.cell == self.cell else 0
