"""The rules of a node's switch between operating systems."""

from hcrs_streams.events.models import Heartbeat, Node
from hcrs_streams.policy.hosts import Host


def switch_refusal(host: Host, os: str) -> str | None:
    """Why the node cannot be drained for that operating system now."""
    if not isinstance(host.machine, Node) or os not in host.machine.bootable_os:
        return f"its bootable_os does not list {os}"
    if host.foreign:
        return "it belongs to another cell"
    if host.switch and host.switch.is_booting:
        return f"it is booting {host.switch.os}"
    if host.booked:
        return "it is reserved for work"
    return None


def is_from_former_manager(host: Host, report: Node | Heartbeat) -> bool:
    """The manager that a node has left sees it vanish, and may go on reporting for a long time."""
    if not host.former:
        return False
    os, manager = host.former
    return (manager is not None and report.manager == manager) or (report.type == "node" and report.os == os)
