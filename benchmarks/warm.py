"""Start delay and cost with and without warm capacity, on Alibaba's image requests.

A request takes one GPU for its recorded time. An instance boots for two minutes, and is billed by the second
from the order to its return, for at least a minute. Work that is put on a booting instance waits for it.
"""

import argparse
import csv
import gzip
import itertools
import json
from collections import Counter, deque
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.common import percentile
from benchmarks.loop import Engine, Json, Scheduler, Timeline
from hcrs_streams.events.quantities import DAY_MS, HOUR_MS
from hcrs_streams.events.reports import Forecast
from hcrs_streams.forecast.demand import DAY, predict
from hcrs_streams.forecast.warmth import Wanted, Warmth
from hcrs_streams.policy.prices import MIN_BILLED_MS

BOOT_MS = 120_000
# The constants were chosen on the time before this share.
SPLIT = 0.7
CLASS = "image"
Request = tuple[int, int]


def read_requests(path: Path) -> list[Request]:
    """When each came and how long it ran, in milliseconds. A time of 0 s is taken as 1 s."""
    with gzip.open(path, "rt") as file:
        return sorted(
            (
                int(datetime.fromisoformat(row["gmt_create"] + "Z").timestamp()) * 1000,
                max(1, int(float(row["exec_time_seconds"]))) * 1000,
            )
            for row in csv.DictReader(file)
        )


def daily_forecasts(requests: list[Request]) -> dict[int, Forecast]:
    """By day since 1970: thousandths of a GPU in use, forecast at midnight from the days before."""
    use = Counter()
    for at_ms, run_ms in requests:
        use[at_ms // HOUR_MS] += run_ms * 1000 / HOUR_MS
    first, forecasts = min(use), {}
    for day in range(first // DAY + 1, max(use) // DAY + 1):
        low, mean, high = predict([use[hour] for hour in range(first, day * DAY)], first, DAY + 1)
        forecasts[day] = Forecast(
            type="forecast", series=CLASS, start_ms=day * DAY_MS, low=low, mean=mean, high=high
        )
    return forecasts


class FixedKeep:
    """The simple rule: every slot is kept for the same time after its work ends."""

    def __init__(self, keep_ms: int) -> None:
        self.keep_ms, self.until_ms = keep_ms, deque()

    def started(self, *_: object) -> None:
        if self.until_ms:
            self.until_ms.pop()

    def ended(self, key: str, now_ms: int) -> None:
        self.until_ms.append(now_ms + self.keep_ms)

    def wanted(self, now_ms: int, *_: object, level: int = 0) -> Wanted:
        while self.until_ms and self.until_ms[0] <= now_ms:
            self.until_ms.popleft()
        return Wanted({CLASS: len(self.until_ms)}, self.until_ms[0] if self.until_ms else None)


class Sketch:
    """The engine's use of a rule, for one class and one type of instance."""

    def __init__(self, rule: Warmth | FixedKeep, gpus: int, forecasts: dict[int, Forecast] | None = None):
        self.rule, self.gpus, self.forecasts = rule, gpus, forecasts or {}
        self.rented_ms, self.load, self.host_of = {}, Counter(), {}
        self.names, self.timer_ms = map("i{}".format, itertools.count()), None

    def next_timer_ms(self) -> int | None:
        return self.timer_ms

    def step(self, now_ms: int, events: Iterable[Json]) -> list[Json]:
        decisions, rented_ms, load = [], self.rented_ms, self.load

        def rent() -> str:
            rented_ms[host := next(self.names)] = now_ms
            decisions.append({"type": "provision", "host": host})
            return host

        def preference(host: str) -> tuple[int, int]:
            return max(now_ms, rented_ms[host] + BOOT_MS), -load[host]

        for event in sorted(events, key=lambda event: event["type"]):
            if event["type"] == "complete":
                load[self.host_of.pop(event["id"])] -= 1
                self.rule.ended(CLASS, now_ms)
            elif event["type"] == "manifest":
                roomy = [host for host in rented_ms if load[host] < self.gpus]
                host = self.host_of[event["id"]] = min(roomy, key=preference) if roomy else rent()
                load[host] += 1
                self.rule.started(CLASS, now_ms, BOOT_MS, self.gpus, 1000)
                decisions.append({"type": "allocation", "workload": event["id"], "host": host})
        forecast, level = self.forecasts.get(now_ms // DAY_MS), 1000 * len(self.host_of)
        slots, again_ms = self.rule.wanted(now_ms, BOOT_MS, forecast, level)
        needed, timers = -(-(len(self.host_of) + slots.get(CLASS, 0)) // self.gpus), [again_ms]
        while len(rented_ms) < needed:
            rent()
        for host in [host for host in reversed(rented_ms) if not load[host]]:
            if (paid_ms := rented_ms[host] + MIN_BILLED_MS) > now_ms:
                timers.append(paid_ms)
            elif len(rented_ms) > needed:
                del rented_ms[host], load[host]
                decisions.append({"type": "deprovision", "host": host})
        self.timer_ms = min(filter(None, timers), default=None)
        return decisions


def engine(gpus: int, warm: bool) -> Engine:
    resources = {"cpu": 8 * gpus, "memory": f"{32 * gpus}Gi", "gpu": gpus}
    offer = {
        "region": "aws/us-east-1",
        "instance_type": "gpu",
        "price_per_hour": gpus,
        "resources": resources,
    }
    policy = {"type": "policy", "version": "1"} | ({"warm": {"boot_time": BOOT_MS / 1000}} if warm else {})
    return Engine([policy, {"type": "offer", "gpu_model": "A10G", **offer}])


def replay(scheduler: Scheduler, requests: list[Request], period: range) -> dict[str, Any]:
    """The figures count the requests and the instance time within the period."""
    timeline, rented_ms, delays_ms, billed_ms = Timeline(scheduler), {}, [], 0
    work = {"type": "manifest", "tenant": "images", "resources": {"cpu": 4, "memory": "16Gi", "gpu": 1}}
    for number, (at_ms, _) in enumerate(requests):
        timeline.send(at_ms, {**work, "id": str(number), "lease": "1h"})
    for now_ms, decision in timeline.run(requests[-1][0] + 2 * HOUR_MS):
        host = decision.get("host")
        if decision["type"] == "provision":
            rented_ms[host] = now_ms
            timeline.send(now_ms + BOOT_MS, {"type": "instance", "host": host, "state": "ready"})
        elif decision["type"] == "allocation":
            at_ms, run_ms = requests[int(decision["workload"])]
            start_ms = max(now_ms, rented_ms[host] + BOOT_MS)
            delays_ms += [start_ms - at_ms] * (at_ms in period)
            timeline.send(
                start_ms + run_ms, {"type": "complete", "tenant": "images", "id": decision["workload"]}
            )
        elif decision["type"] == "deprovision":
            since_ms = rented_ms.pop(host)
            billed_ms += _overlap(since_ms, max(now_ms, since_ms + MIN_BILLED_MS), period)
    billed_ms += sum(_overlap(since_ms, timeline.now_ms, period) for since_ms in rented_ms.values())
    assert len(delays_ms) == sum(at_ms in period for at_ms, _ in requests), "each request must start once"
    return {
        "p95_delay_s": percentile(delays_ms, 0.95) / 1000,
        "mean_delay_s": round(sum(delays_ms) / len(delays_ms) / 1000, 1),
        "over_a_minute_percent": round(100 * sum(delay > 60_000 for delay in delays_ms) / len(delays_ms), 1),
        "instance_hours": round(billed_ms / HOUR_MS, 1),
    }


def _overlap(start_ms: int, stop_ms: int, period: range) -> int:
    return max(0, min(stop_ms, period.stop) - max(start_ms, period.start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--tuning", action="store_true", help="measure before the split, not after it")
    parser.add_argument("--engine", action="store_true", help="drive the engine, starting at the split")
    parser.add_argument("--gpus", type=int, nargs="+", default=[1, 4, 8], help="the sizes of instance to try")
    args = parser.parse_args()
    requests = read_requests(args.data / "demand" / "alibaba_genai_lora_request_trace.csv.gz")
    split_ms = requests[0][0] + int(SPLIT * (requests[-1][0] - requests[0][0]))
    period, forecasts = range(split_ms) if args.tuning else range(split_ms, 2**62), daily_forecasts(requests)
    requests = [r for r in requests if r[0] < period.stop and (r[0] in period or not args.engine)]
    for gpus in args.gpus:
        if args.engine:
            schedulers = {"cold": engine(gpus, warm=False), "learned": engine(gpus, warm=True)}
        else:
            schedulers = {
                "cold": Sketch(FixedKeep(0), gpus),
                **{f"keep {n} min": Sketch(FixedKeep(n * 60_000), gpus) for n in (2, 5, 20)},
                "learned": Sketch(Warmth(), gpus),
                "learned, with forecasts": Sketch(Warmth(), gpus, forecasts),
            }
        found = {name: replay(scheduler, requests, period) for name, scheduler in schedulers.items()}
        for name, figures in found.items():
            extra = round(100 * (figures["instance_hours"] / found["cold"]["instance_hours"] - 1), 1)
            print(
                json.dumps({"gpus": gpus, "rule": name, **figures, "extra_cost_percent": extra}), flush=True
            )


if __name__ == "__main__":
    main()
