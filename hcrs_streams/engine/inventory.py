"""The part of a cell's state that is about machines, prices and the policy."""

from collections import deque
from collections.abc import Iterable

from hcrs_streams.engine.bill import Bill
from hcrs_streams.events.codec import Input, Json
from hcrs_streams.events.models import NOTHING, Heartbeat, Machine, Node, Offer, OfferKey
from hcrs_streams.events.reasons import Released
from hcrs_streams.events.reports import Instance
from hcrs_streams.policy import prices
from hcrs_streams.policy.hosts import ZONE, Host, Switching, add, family_of
from hcrs_streams.policy.world import World

LATENCY_POOL = 256
SET_ASIDE_MS = 600_000


class Inventory:
    def __init__(self, cell: int) -> None:
        self.world = World(cell)
        self.hosts = self.world.hosts
        self.now_ms = 0
        self.serial = 0
        self.idle_instances: dict[str, Host] = {}
        self.bill = Bill(self.world)
        self._prepaid: dict[OfferKey, Offer] = {}
        # Hosts that have refused work, until when they get no more.
        self.paused: dict[str, int] = {}
        self.switching: dict[str, Host] = {}
        # The latest reports from managers that their nodes have left.
        self.latency_pool: deque[Json] = deque(maxlen=LATENCY_POOL)

    def touch(self, host: Host) -> Host:
        self.world.touched_hosts[host.name] = host
        return host

    def wanted_labels(self) -> Iterable[str]:
        """The labels that waiting work selects by."""
        return ()

    def forget_verdicts(self) -> None:
        """Drop the guardrails' verdicts on classes that have no live work; they are asked again when some comes."""

    def note_region(self, region: str) -> None:
        if region not in self.world.regions_seen:
            self.world.regions_seen.add(region)
            self.forget_verdicts()

    def note_names(self, machine: Machine) -> None:
        world = self.world
        self.note_region(machine.region)
        if not machine.resources.named.keys() <= set(world.host_resources):
            world.host_resources = tuple(sorted({*world.host_resources, *machine.resources.named}))
        if machine.labels and not machine.labels.keys() <= world.label_keys:
            world.label_keys |= machine.labels.keys()
            self.select_by(self.wanted_labels())

    def select_by(self, keys: Iterable[str]) -> None:
        """Machines are told apart only by labels that are asked for; a label for each would make them all unlike."""
        world = self.world
        if fresh := (world.label_keys.intersection(keys) - world.selector_keys):
            world.selector_keys |= fresh
            world.rules_changed()
            for host in self.hosts.values():
                self.touch(host).family = family_of(host.machine, world.selector_keys)

    def set_node(self, given: Input) -> None:
        node: Node = given.event
        world = self.world
        self.note_names(node)
        family, capacity = family_of(node, world.selector_keys), node.resources.vector
        if not (host := self.hosts.get(node.id)):
            self.serial += 1
            host = self.hosts[node.id] = Host(node.id, self.serial, node, given.raw, family, NOTHING, 0)
        # A zone, a label or a GPU model that was not stated before describes the same machine better.
        is_another = any(was and was != now for was, now in zip(host.family[:ZONE], family, strict=False))
        if is_another or node.incarnation > host.incarnation:
            _replace_machine(host, node.incarnation)
        world.capacity = add(add(world.capacity, capacity), host.capacity, -1)
        host.machine, host.raw, host.family, host.capacity = node, given.raw, family, capacity
        host.silent, host.foreign, host.ended = False, node.cell != world.cell, ""
        if host.switch and (host.switch.is_booting or node.os == host.switch.os or host.foreign):
            self._set_switch(host, None)
        host.beating = host.beating and host.state != "down"
        self._set_price(host, node.cost_per_hour)

    def note_heartbeat(self, beat: Heartbeat) -> None:
        host = self.touch(self.hosts[beat.host])
        if (beat.incarnation or 0) > host.incarnation:
            _replace_machine(host, beat.incarnation or 0)
        host.beating, host.silent = True, False
        if beat.external:
            host.external = beat.external.vector

    def note_instance(self, report: Instance) -> None:
        world, host, now_ms = self.world, self.touch(self.hosts[report.host]), self.now_ms
        key, host.provider_id = host.offer_key, report.provider_id or host.provider_id
        if not world.hears_instances:
            world.hears_instances = True
            world.touched_offers.update(dict.fromkeys(world.pools.rates))
        if report.state == "ready":
            host.is_up = True
            world.pools.ready(key, now_ms)
            return
        host.ended = str(Released.INTERRUPTED if report.state == "interrupted" else Released.HOST_LOST)
        if report.state == "failed":
            world.pools.failed(key, now_ms)
            self.set_aside(key, world.pools.sold_out.until_ms(key, now_ms))
        elif report.state == "interrupted":
            world.pools.interrupted(key, now_ms)
            self.set_aside(key, max(now_ms + SET_ASIDE_MS, world.set_aside.get(key, 0)))

    def set_aside(self, key: OfferKey, until_ms: int | None) -> None:
        self.world.touched_offers[key] = None
        if until_ms is None:
            del self.world.set_aside[key]
        else:
            self.world.set_aside[key] = until_ms

    def pause(self, name: str, until_ms: int | None) -> None:
        self.touch(self.hosts[name]).is_paused = until_ms is not None
        if until_ms is None:
            self.paused.pop(name, None)
        else:
            self.paused[name] = until_ms

    def note_switch(self, record: Json) -> None:
        """A step of a switch: `drain`, `reprovision`, `undrain` or `boot_timeout`."""
        host, kind = self.hosts[record["host"]], record["type"]
        assert isinstance(host.machine, Node)
        switch = None
        if kind == "drain":
            switch = Switching(record["os"], self.now_ms, record["ordered"])
        elif kind == "reprovision":
            switch = Switching(record["os"], self.now_ms, False, is_booting=True)
            host.former, host.switched_ms = (host.machine.os, host.machine.manager), self.now_ms
        elif kind == "boot_timeout":
            # Nobody knows what it runs now, so the next manager to report it is believed.
            host.former, host.ended = None, str(Released.HOST_LOST)
        self._set_switch(host, switch)

    def _set_switch(self, host: Host, switch: Switching | None) -> None:
        self.touch(host).switch = switch
        if switch:
            self.switching[host.name] = host
        else:
            del self.switching[host.name]

    def set_offer(self, given: Input) -> None:
        offer: Offer = given.event
        key, offers = offer.key, self.world.offers
        offers[key] = given
        self.note_names(offer)
        # A price list holds many rates for reservations that nobody has bought.
        if is_prepaid := offer.purchase == "reserved" and (bool(offer.limit) or key in self._prepaid):
            self._prepaid[key] = offer
        # The price of Linux sets the licence part of its Windows twin.
        changed = [each for each in dict.fromkeys([key, (*key[:4], "windows")]) if each in offers]
        self.world.touched_offers.update(dict.fromkeys(changed))
        self.reprice(changed, prepaid=is_prepaid)

    def reprice(self, keys: list[OfferKey], prepaid: bool) -> None:
        for key in keys:
            offer = self.world.offers[key].event
            if key in self.world.rented and offer.price_per_hour:
                terms = prices.quote(self.world, offer)
                for host in self.world.rented[key].values():
                    self._set_price(host, terms.price - terms.licence * bool(host.benefit_cores))
        if prepaid:
            self.bill.count_reservations(list(self._prepaid.values()))

    def _set_price(self, host: Host, price: int) -> None:
        paid = host.rented_ms is not None or bool(host.work)
        self.bill.count_host(host, -paid)
        self.touch(host).price = price
        self.bill.count_host(host, +paid)

    def provision(self, decision: Json) -> None:
        self.serial += 1
        offer, with_benefit = self.world.offers[offer_key(decision)], decision.get("hybrid_benefit", False)
        self.world.pools.launched(
            offer.event.key, self.now_ms, prices.stated_interruptions(self.world, offer.event)
        )
        self.add_host(
            prices.instance(self.world, decision["host"], self.serial, offer, self.now_ms, with_benefit)
        )

    def add_host(self, host: Host) -> None:
        world = self.world
        self.hosts[host.name] = self.touch(host)
        world.capacity = add(world.capacity, host.capacity)
        if host.rented_ms is not None:
            self.idle_instances[host.name] = host
            world.rented.setdefault(host.offer_key, {})[host.name] = host
            world.benefit_cores_used += host.benefit_cores
            self.bill.count_host(host, +1)

    def deprovision(self, host: Host) -> None:
        world = self.world
        self.pause(host.name, None)
        world.pools.ended(host.offer_key, self.now_ms)
        del self.idle_instances[host.name], self.hosts[host.name], world.rented[host.offer_key][host.name]
        if not world.rented[host.offer_key]:
            del world.rented[host.offer_key]
        world.capacity = add(world.capacity, host.capacity, -1)
        world.benefit_cores_used -= host.benefit_cores
        self.bill.count_host(self.touch(host), -1)
        self.bill.charge_minimum(host, self.now_ms - (host.rented_ms or 0))


def _replace_machine(host: Host, incarnation: int) -> None:
    host.replaced, host.incarnation = bool(host.work), incarnation
    host.beating, host.external = False, NOTHING


def offer_key(provision: Json) -> OfferKey:
    p = provision
    return (p["region"], p["zone"] or "", p["instance_type"], p["purchase"], p["os"])
