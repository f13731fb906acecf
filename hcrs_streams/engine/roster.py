"""The part of a cell's state that says which workloads there are: parked, live, or lately ended."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import replace

from hcrs_streams.engine.holdings import Holdings
from hcrs_streams.engine.lines import Lines, tally
from hcrs_streams.engine.parked import Parked
from hcrs_streams.engine.timers import Timers
from hcrs_streams.events.codec import Input, Spec, Submission
from hcrs_streams.events.datasets import Dataset
from hcrs_streams.forecast.history import History
from hcrs_streams.policy.hosts import REGION, Job, Workload

ENDED_KEPT = 200_000


def replica_key(name: str, replica: int | None) -> str:
    """No id has a tab in it."""
    return name if replica is None else f"{name}\t{replica}"


class Roster(Holdings):
    def __init__(self, cell: int) -> None:
        super().__init__(cell)
        self.workloads: dict[str, Workload] = {}
        self.jobs: dict[str, Job] = {}
        self.queue = Lines()
        self.ended: OrderedDict[str, tuple[str, int]] = OrderedDict()
        self.history = History()
        self.parked: dict[str, Parked] = {}
        self.parked_by_tenant: Counter[str] = Counter()
        self.parking_timers: Timers[Parked] = Timers()
        # How many live workloads ask to be near each workload.
        self.followers: Counter[str] = Counter()

    @property
    def waiting_count(self) -> int:
        return self.queue.pending_by_tenant.total()

    @property
    def live_tenants(self) -> set[str]:
        """Those with running or waiting work, or with datasets."""
        return {
            *self.world.tenant_use,
            *self.queue.pending_by_tenant,
            *self.parked_by_tenant,
            *self.datasets_by_tenant,
        }

    def members(self, name: str) -> list[Workload]:
        """The live replicas of `tenant/id`."""
        if name in self.workloads:
            return [self.workloads[name]]
        return list(self.jobs[name].replicas.values()) if name in self.jobs else []

    def wanted_labels(self) -> Iterable[str]:
        return (key for w in self.workloads.values() for key in w.spec.terms.node_selector)

    def _add_manifest(self, m: Submission) -> None:
        spec, now_ms = m.spec, self.now_ms
        name, count = f"{spec.tenant}/{m.id}", 1 if spec.is_simple else spec.terms.count
        self.ended.pop(name, None)
        if not spec.is_simple:
            self.select_by(spec.terms.node_selector)
        for replica in range(count):
            self.serial += 1
            workload = Workload(
                name, m.id, spec, m.fingerprint, m.request_id, m.run, m.labels, m.timing, self.serial, now_ms
            )
            self.register(workload, replica if count > 1 else None)
            self.queue.add(workload, now_ms)
            self.history.arrived(spec, now_ms)

    def register(self, workload: Workload, replica: int | None) -> None:
        if replica is not None:
            workload.job, workload.replica = self.jobs.setdefault(workload.key, Job()), replica
            workload.job.replicas[replica] = workload
            workload.key = replica_key(workload.key, replica)
        self.workloads[workload.key] = workload
        if workload.spec.terms.near:
            self._follow(workload.spec, +1)

    def _follow(self, spec: Spec, sign: int) -> None:
        if spec.terms.near and spec.terms.near.workload:
            tally(self.followers, name := f"{spec.tenant}/{spec.terms.near.workload}", sign)
            self.locate(name)
        elif spec.terms.near:
            tally(self.readers, f"{spec.tenant}/{spec.terms.near.dataset}", sign)

    def locate(self, name: str) -> None:
        """Note where a workload that others follow runs. Of replicas, the first that runs counts.

        One that is moving to another region is nowhere, as the move may yet fail.
        """
        members = self.members(name) if name in self.followers else []
        places = ({copy.site[REGION] for copy in (w, w.twin) if copy and copy.site} for w in members)
        self.set_anchor(name, next((regions.pop() for regions in places if len(regions) == 1), None))

    def park(self, parked: Parked) -> None:
        manifest = parked.given.event
        self.parked[name := f"{manifest.tenant}/{manifest.id}"] = parked
        self.ended.pop(name, None)
        tally(self.parked_by_tenant, manifest.tenant, +1)
        if parked.give_up_ms:
            self.parking_timers.add(parked.give_up_ms, parked)

    def parked_readers(self, dataset: Dataset) -> dict[str, Parked]:
        def reads(spec: Spec) -> bool:
            return spec.tenant == dataset.tenant and bool(
                spec.terms.near and spec.terms.near.dataset == dataset.id
            )

        return {name: parked for name, parked in self.parked.items() if reads(parked.given.event.spec)}

    def _declare(self, given: Input) -> None:
        """Plugins are asked about what is newly parked, and under new tags a dataset's readers may need others."""
        former = self.world.datasets.get(f"{given.event.tenant}/{given.event.id}")
        self.list_dataset(given)
        if not former or former.dataset.classifications != given.event.classifications:
            for name in self.parked_readers(given.event):
                self.park(replace(self._unpark(name)))

    def _unpark(self, name: str) -> Parked:
        parked = self.parked.pop(name)
        tally(self.parked_by_tenant, parked.given.event.tenant, -1)
        if parked.give_up_ms:
            self.parking_timers.cancel(parked.give_up_ms, parked)
        return parked

    def _end(self, workload: Workload, remember: bool) -> None:
        del self.workloads[workload.key]
        name = workload.key
        if workload.spec.terms.near:
            self._follow(workload.spec, -1)
        if workload.job and workload.replica is not None:
            del workload.job.replicas[workload.replica]
            if workload.job.replicas:
                return
            name = workload.name
            del self.jobs[name]
        if remember:
            self._remember(name, workload.fingerprint)

    def _remember(self, name: str, fingerprint: str) -> None:
        self.ended[name] = (fingerprint, self.now_ms)
        if len(self.ended) > ENDED_KEPT:
            self.ended.popitem(last=False)
