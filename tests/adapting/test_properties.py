"""Random fleets whose agents, operators and plugins answer the scheduler. Restarts must change nothing.

For a longer run, or one seed: HCRS_SIMULATION_SEEDS=100-400 pytest tests/adapting/test_properties.py
"""

import os

import pytest

from tests import kit
from tests.kit import FRANKFURT, HOME, OHIO, Scheduler
from tests.pipeline.worlds import AZURE, TENANTS, World

FIRST, _, LAST = os.environ.get("HCRS_SIMULATION_SEEDS", "0-11").partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)
MANAGERS = {"linux": "slurm", "windows": "hpc-pack"}


class LivelyWorld(World):
    def shape(self):
        near = [{"dataset": "docs"}, *({"workload": f"w{n}"} for n in range(3))]
        terms = super().shape() | self.some(0.15, near=near, context_class=("chat",))
        return terms | ({"movable": True, "lease": self.pick(900, 7200, None)} if self.pick(0, 1, 1) else {})

    def node(self):
        made = super().node()
        os = self.pick(*[made.get("os", "linux")] * 4, "windows")
        return made | {"os": os, "manager": MANAGERS[os], "bootable_os": list(MANAGERS)}

    def policy(self):
        gate = {
            "name": "gate",
            "hook": self.pick("onPreSchedule", "lease"),
            "entry_point": "x",
            "tenants": "lab",
        }
        signals = ("pending_workload", "current_activity", "submission_history", "anticipated_workload")
        rego = 'package hcrs\n\ndeny_region contains "no" if input.region.name == "azure/westeurope"\n'
        rules = self.some(
            0.25,
            os_balance=({"windows": 0.5}, {"follow": dict.fromkeys(signals, 1), "minimum_stay": "10m"}),
            advisory=("moves", "purchases", "switches"),
            plugins=([gate],),
            warm=({},),
            rebalance=({"every": "1m", "minimum_stay": 0}, {"max_moving": 2, "warm_up": 30}),
        )
        rules |= self.some(0.04, guardrails=({"g": rego},))
        return super().policy() | rules | {"context_classes": {"chat": {"l99_ms": 100}}}

    def advance(self):
        self.seconds += self.pick(0, 1, 10, 30, 60, 60, 200, 300, 2000)

    def fact(self):
        region = self.pick(HOME, FRANKFURT, OHIO, AZURE)
        tier = {"type": "storage", "region": region, "tier": "hot", "price_per_gb_month": self.pick(0.01, 9)}
        data = {
            "type": "dataset",
            "id": "docs",
            "tenant": self.pick(*TENANTS),
            "size": "1Gi",
            "region": region,
        }
        data |= self.some(0.3, classifications=("EU-Personal",), version=(2, 3), lease=(100, 3000))
        return self.pick(
            tier, data, {"type": "switch", "host": f"n{self.pick(0, 1)}", "os": self.pick(*MANAGERS)}
        )

    def answer(self, s):
        """To one of the latest decisions, which may be out of date by now."""
        decision = self.pick({"type": None}, *s.decisions[-self.pick(5, 30, 200) :])
        match decision["type"]:
            case "allocation" if self.pick(0, 1):
                state = self.pick(*["started"] * 6, "exited", "refused")
                return kit.execution(decision, state, exit_code=self.pick(0, 1))
            case "allocation":
                names = {"tenant": decision["tenant"], "workload": decision["workload"]}
                return {"type": "requests", **names, "count": 9, "latency_ms": {"100": 8, "inf": 1}}
            case "provision" if self.often("provisioners", 0.9):
                return kit.instance(
                    decision["host"], self.pick(*["ready"] * 6, "failed", "interrupted", "gone")
                )
            case "reprovision":
                os = decision["os"]
                known = self.nodes[decision["host"]] = self.nodes[decision["host"]] | {"os": os}
                return known | {"manager": MANAGERS[os], "bootable_os": list(MANAGERS)}
            case "recommendation":
                return {"type": "approve", "id": decision["id"]}
        for parked in s.cell.state.parked.values():
            work, verdict = parked.given.event, {"plugin": "gate", "allow": self.pick(True, True, False)}
            names = {"tenant": work.tenant, "id": work.id, "fingerprint": work.fingerprint}
            return {"type": "validation", **names, "verdicts": [verdict], **self.some(0.3, lease=(500,))}
        return kit.tick


@pytest.mark.parametrize("seed", SEEDS)
def test_restarts_and_snapshots_change_no_decision(seed):
    world = LivelyWorld(seed, beats=False)
    steady, restarted = Scheduler(), Scheduler(snapshot_after=300)
    for step in world.history(50):
        events = [*step.events, *(world.answer(steady) for _ in range(world.pick(0, 2, 8)))]
        events += [world.fact() for _ in range(world.often("facts", 0.2))]
        made = [
            [d for d in s.at(step.seconds, *events).without_tokens() if "seq" in d]
            for s in (steady, restarted)
        ]
        assert made[0] == made[1]
        assert restarted.cell.engine.placer.vetoes == 0
        world.pick(restarted.restart, restarted.reload, *[lambda: None] * 6)()
    restarted.audit()
    steady.audit()
