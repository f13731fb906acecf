"""Random fleets in which nothing comes or goes. Moves must come to an end, and must not raise the bill."""

import random
from collections import Counter

import pytest

from tests.adapting.test_advice import approve
from tests.adapting.test_moves import moves
from tests.adapting.test_properties import SEEDS
from tests.kit import FRANKFURT, HOUR, OHIO, Scheduler, complete, manifest, node, offer, policy, tick
from tests.pipeline.worlds import AZURE

TENANTS = {
    "apart": {"isolated": True},
    "capped": {"quota": {"cpu": 24}},
    "poor": {"budget": {"dollars": 30, "period": "1d"}},
    "acme": {},
}


class Fleet:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.os, self.gpus = self.pick("linux", "linux", "windows"), self.pick(0, 0, 1)

    def pick(self, *choices):
        return self.random.choice(choices)

    def policy(self):
        committed = {"per_hour": self.pick(0.5, 2, 6), "percent": 20}
        pricing = {
            "hybrid_benefit_cores": self.pick(0, 8, 24),
            "commitments": dict.fromkeys(self.pick([], ["aws"], ["aws", "azure"]), committed),
        }
        seats = {region: {"named": {"seats": self.pick(2, 9)}} for region in (FRANKFURT, AZURE)}
        return policy(tenants=TENANTS, pricing=pricing, regions=seats, advisory=self.pick([], [], ["moves"]))

    def offer(self, n):
        cpu, gpu = self.pick(2, 4, 8, 16, 32), self.gpus * self.pick(0, 1, 4)
        purchase = self.pick("on_demand", "on_demand", "on_demand", "spot", "reserved")
        price = (cpu * 0.05 + gpu) * self.random.uniform(0.5, 1.6) * (0.4 if purchase == "spot" else 1)
        terms = {"purchase": purchase, "region": self.pick(FRANKFURT, OHIO, AZURE), "zone": self.pick(*"ab")}
        terms |= {"limit": 2} if purchase == "reserved" else self.pick({}, {}, {"limit": 1})
        return offer(
            f"t{n}",
            round(price, 4),
            cpu,
            f"{4 * cpu}Gi",
            gpu=gpu,
            os=self.os,
            licence_included=False,
            **terms,
        )

    def node(self, n):
        cpu, gpu = self.pick(4, 8, 32), self.gpus * self.pick(0, 2)
        return node(f"n{n}", cpu, f"{4 * cpu}Gi", gpu=gpu, os=self.os, cost_per_hour=self.pick(0, 0.3, 1))

    def work(self, n):
        terms = {"movable": self.pick(False, *[True] * 5), "interruptible": self.pick(False, True)}
        terms |= {"tenant": self.pick(*TENANTS, "acme"), "gpu": self.gpus * self.pick(0, 0.25, 0.5, 1)}
        spread = {"count": 3, "spread": self.pick("host", {"over": "zone", "max": 2})}
        terms |= self.pick(*[{}] * 7, spread, {"named": {"seats": 1}}, {"max_cost_per_hour": 1})
        return manifest(f"w{n}", self.pick(1, 2, 3, 4, 8), self.pick("1Gi", "12Gi"), os=self.os, **terms)


def spent(s, start, stop):
    s.at(start, tick)
    before = s.dollars()
    s.at(stop, tick)
    return (s.dollars() - before) / (stop - start) * HOUR


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fleet_at_rest_settles_and_costs_no_more(seed):
    bills = []
    for max_moving in (0, 100):
        fleet, s = Fleet(seed), Scheduler()
        rules = fleet.policy()
        s.at(1, rules | {"rebalance": {"max_moving": 0}}, *map(fleet.offer, range(5)), fleet.node(0))
        work = [fleet.work(n) for n in range(fleet.pick(4, 12, 30))]
        for n, each in enumerate(work):
            s.at(2 + n, each | {"max_wait": 0})
        ended = (complete(each["id"], each["tenant"]) for each in work[::4])
        s.at(40, *map(fleet.offer, range(5, 9)), fleet.node(1), *ended)
        s.at(50, rules | {"version": "2", "rebalance": {"max_moving": max_moving}})
        for minute in range(1, 16):
            if advice := s.at(60 * minute).of("recommendation"):
                s.at(60 * minute + 1, *map(approve, advice))
        bills.append(spent(s, 3 * HOUR, 4 * HOUR))
    counts = Counter((move["workload"], move.get("replica")) for move in moves(s.decisions))
    assert max(counts.values(), default=0) <= 5
    assert bills[1] <= bills[0] + 1e-6
    s.audit()
