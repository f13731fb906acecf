"""The periodic analysis that shares dual-boot nodes between Linux and Windows."""

from hcrs_streams.engine import advice, switches
from hcrs_streams.engine.os_signals import Amounts, Signals
from hcrs_streams.engine.round import Round
from hcrs_streams.events.adaptation import OsBalance
from hcrs_streams.events.models import CPU, Node
from hcrs_streams.events.quantities import MICRO, MILLI
from hcrs_streams.policy.hosts import Host
from hcrs_streams.policy.switches import switch_refusal

_OTHER = {"linux": "windows", "windows": "linux"}


def _bound_for(host: Host) -> str:
    return host.switch.os if host.switch else host.machine.os


def analyse(round_: Round) -> None:
    rules = round_.state.world.policy.os_balance
    if rules and (round_.has_reached(rules.every) or round_.has_new_policy):
        _Analysis(round_, rules).run()


def approved(round_: Round, subject: str) -> None:
    os, _, name = subject.partition(" ")
    host, rules = round_.state.hosts[name], round_.state.world.policy.os_balance
    if rules and _Analysis(round_, rules).still_wants(host, os):
        switches.drain(round_, host, os, is_ordered=True)


class _Analysis:
    """Amounts are millicores. A node that is on its way counts for the system that it is bound for."""

    def __init__(self, round_: Round, rules: OsBalance) -> None:
        self.round, self.state, self.rules = round_, round_.state, rules
        serving = [
            h for h in self.state.hosts.values() if h.rented_ms is None and (h.switch or h.state == "ready")
        ]
        self.nodes = [h for h in serving if isinstance(h.machine, Node) and len(h.machine.bootable_os) > 1]
        self.signals = Signals(self.state, rules, self.nodes)
        self.capacity, self.switchable = Amounts(), Amounts()
        for amounts, hosts in ((self.capacity, serving), (self.switchable, self.nodes)):
            for host in hosts:
                amounts[_bound_for(host)] += host.capacity[CPU]
        self.mixed, self.demand = self.signals.mixed() if self.nodes else {}, Amounts()
        for name, amounts in self.mixed.items():
            for os, amount in amounts.items():
                self.demand[os] += amount * rules.follow[name] // MICRO  # type: ignore[index]

    def still_wants(self, host: Host, os: str) -> bool:
        if host not in self.nodes or not self._may_switch(host, os):
            return False
        missing = self._windows_wanted() - self.switchable["windows"]
        return self._helps(host, os, missing if os == "windows" else -missing)

    def _may_switch(self, host: Host, os: str) -> bool:
        return host.machine.os != os and not (host.switch or switch_refusal(host, os))

    def _helps(self, host: Host, os: str, missing: int) -> bool:
        return 2 * missing > host.capacity[CPU] and self._pays(host, os, missing)

    def run(self) -> None:
        if not (total := self.switchable.total()):
            return
        wanted, present = self._windows_wanted(), self.switchable["windows"]
        cores = {name: {os: amounts[os] / MILLI for os in _OTHER} for name, amounts in self.mixed.items()}
        shares = {"windows": round(present / total, 4), "windows_wanted": round(wanted / total, 4)}
        aligned = round(1 - abs(wanted - present) / total, 4)
        self.round.note(
            {"type": "alignment", "time": self.round.time, "aligned": aligned, **shares, "signals": cores}
        )
        self._shift("windows" if wanted > present else "linux", abs(wanted - present))

    def _windows_wanted(self) -> int:
        total, present = self.switchable.total(), self.switchable["windows"]
        if self.rules.windows is not None:
            return total * self.rules.windows // MICRO
        if not self.demand.total():
            return present
        fixed = self.capacity["windows"] - present
        wanted = self.capacity.total() * self.demand["windows"] // self.demand.total() - fixed
        # However small its share, work that waits gets a node if its system has none that can switch.
        node = min(host.capacity[CPU] for host in self.nodes) * (len(self.nodes) > 1)
        least, spared = (node * bool(self.signals.waiting[os]) for os in ("windows", "linux"))
        return max(least, min(wanted, total - spared))

    def _shift(self, os: str, missing: int) -> None:
        for host in switches.in_order(self.state):
            switch = host.switch
            is_open = switch and not (switch.is_booting or switch.is_ordered)
            if switch and is_open and switch.os != os and 2 * missing > host.capacity[CPU]:
                switches.undrain(self.round, host)
                missing -= self._count(host, os)
        now_ms, room = self.round.now_ms, self.rules.max_switching - len(self.state.switching)
        free = [
            host
            for host in self.nodes
            if self._may_switch(host, os)
            and now_ms - host.switched_ms >= self.rules.boot_time + self.rules.minimum_stay
        ]
        for host in sorted(free, key=lambda host: (self._drain_ms(host), host.serial)):
            if room > 0 and self._helps(host, os, missing):
                self._switch(host, os)
                room, missing = room - 1, missing - self._count(host, os)

    def _count(self, host: Host, os: str) -> int:
        self.capacity[os] += host.capacity[CPU]
        self.capacity[_OTHER[os]] -= host.capacity[CPU]
        return host.capacity[CPU]

    def _drain_ms(self, host: Host) -> int:
        return max((workload.remaining_ms(self.round.now_ms) for workload in host.work.values()), default=0)

    def _pays(self, host: Host, os: str, missing: int) -> bool:
        """The node serves nobody while it boots, and is half idle while it drains."""
        if self.rules.windows is not None or (self.signals.waiting[os] and not self.capacity[os]):
            return True
        live, size = self.signals.running + self.signals.waiting, host.capacity[CPU]
        weight = sum(self.rules.follow.values())
        needed = {each: max(live[each], self.demand[each] * MICRO // weight) for each in _OTHER}
        if 2 * needed[os] <= self.capacity[os]:
            return False  # That system has room to spare.
        missed = min(size, max(0, needed[_OTHER[os]] - self.capacity[_OTHER[os]] + size))
        lost = missed * (self.rules.boot_time + self._drain_ms(host) // 2)
        stay_ms = max(self.rules.minimum_stay, self.rules.every)
        return min(size, 2 * missing - size) * stay_ms > lost

    def _switch(self, host: Host, os: str) -> None:
        if "switches" not in self.state.world.policy.advisory:
            switches.drain(self.round, host, os, is_ordered=False)
            return
        waiting = self.signals.waiting[os] / MILLI
        message = (
            f"switch {host.name} from {host.machine.os} to {os}, for which {waiting:g} cores of work wait"
        )
        rented = [h for h in self.state.hosts.values() if h.rented_ms is not None and h.machine.os == os]
        cores = sum(h.capacity[CPU] for h in rented)
        saving = sum(h.price for h in rented) * min(cores, host.capacity[CPU]) // (cores or 1)
        advice.recommend(self.round, "switches", f"{os} {host.name}", message, max(0, saving - host.price))
