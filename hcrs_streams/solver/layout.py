"""The arrays that the solver works on.

Money is in dollars and time in hours. Resources are whole numbers held as floats, which is exact
up to 2**53. A resource vector has any length; it starts with CPU, memory, storage and GPU.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hcrs_streams.events.models import GPU, MAX_GPUS
from hcrs_streams.events.policy import MAX_SHARING_TENANTS
from hcrs_streams.events.quantities import HOUR_MS
from hcrs_streams.events.reasons import Rule
from hcrs_streams.policy.prices import MIN_BILLED_MS

Array = NDArray[Any]

# A rule's code is its place in `RULES` plus one; zero means that no rule objects.
RULES = tuple(Rule)
CODE = {rule: code for code, rule in enumerate(RULES, 1)}
CAPACITY, ISOLATION, CEILING = CODE[Rule.CAPACITY], CODE[Rule.ISOLATION], CODE[Rule.COST_CEILING]
UNAVAILABLE, SPREAD, HELD, CAN_WAIT = (
    CODE[r] for r in (Rule.UNAVAILABLE, Rule.SPREAD, Rule.HELD, Rule.CAN_WAIT)
)
BUDGET, APPROVAL = CODE[Rule.BUDGET], CODE[Rule.APPROVAL]
# In a tally: offers that were not weighed, because one at least as large costs no more.
OUTPRICED = len(RULES) + 1

WORDS = (MAX_SHARING_TENANTS + 1) // 64
# Each site may draw on three pools: a count of machines, owned licences, and committed spend.
LIMIT, LICENCE, COMMITMENT = range(3)
# The workloads on a host that are expected to end last stand for all of it.
RUNS = 4
# A host has this many instants at which room is promised to others; the last stands for all later ones.
CLAIMS = 4
# How a class may rent: freely; only if that is a bargain, or it could not rent later; not before it has
# tried to evict; not until an operator approves.
RENTS, PATIENT, OWNED_ONLY, UNAPPROVED = range(4)
ALONE, SHARED = 8, 40
SHORTLIST = ALONE + SHARED
BEST = 3
MIN_BILLED_HOURS = MIN_BILLED_MS / HOUR_MS
TERM_NAMES = ("compute", "scarcity", "egress", "storage", "interruption", "latency", "risk")
# Vectors up to this long share one compiled form of the kernels.
MIN_WIDTH = 12


def aligned(*fields: tuple[Any, ...]) -> np.dtype[Any]:
    return np.dtype(list(fields), align=True)


@cache
def site_dtype(width: int) -> np.dtype[Any]:
    """A host in use, something that can be started (an offer, or a kind of idle node), or a planned machine."""
    return aligned(
        ("open", "?"),
        ("attached", "?"),  # Storage is rented as volumes.
        ("metered", "?"),  # It is billed by the second, and not owned or prepaid.
        ("running", "?"),  # It is a host already.
        ("claims", "i1"),
        ("dims", "i2"),
        ("family", "i4"),
        ("group", "i4"),  # The isolated tenant on it, 0 for others, -1 for nobody.
        ("devices", "i4"),
        ("room", "f8", width),
        ("present", "i8", WORDS),  # Bits of the tenants on it that take part in `shares_with`.
        ("gpu_free", "i2", MAX_GPUS),
        ("inverse", "f8", width),  # 1 / capacity, or 0.
        ("shadow", "f8", width),  # Dollars an hour for one unit of a scarce resource.
        ("skip", "i8"),  # In `supply`: how many rows, from this one on, are of its family.
        ("rent", "f8"),  # The shadow price of all of it.
        ("cores", "f8"),
        ("price", "f8"),  # What keeping it one more hour adds to the bill.
        ("billed", "f8"),  # Its price in micro-dollars, as a cost ceiling counts it.
        ("interruption", "f8"),
        ("weight", "f8"),  # Of the work that was on it before this round.
        ("pool", "i4", 3),
        ("draw", "f8", 3),
        ("saving", "f8", 3),
        ("runs", "f8", (RUNS, 3)),  # Start, expected length and end of lease.
        ("leased_ms", "f8"),  # When its last lease ends; kept only if some tenant has a budget.
        ("replicas", "i8"),  # Of the workload that is being spread.
        ("claim_ms", "f8", CLAIMS),
        ("claim_group", "i8", CLAIMS),
        ("claim_present", "i8", (CLAIMS, WORDS)),
        ("spare", "f8", (CLAIMS, width)),  # The room at that instant, with GPUs counted whole.
        # The rest is the kernels' own.
        *[
            (name, "i8")
            for name in (
                "stamp",
                "origin",
                "count",
                "head",
                "group0",
                "appraised",
                "appraised_for",
                "mix_start",
                "mix_stop",
            )
        ],
        *[(name, "f8") for name in ("rate", "cost", "guide", "guide0", "life0")],
        *[
            (name, "f8")
            for name in ("longest0", "squares0", "longest", "squares", "linear", "size", "size_hours")
        ],
        *[(name, "f8", 3) for name in ("whole", "before", "after")],
        ("present0", "i8", WORDS),
        ("took", "f8", 3),
    )


@cache
def class_dtype(width: int) -> np.dtype[Any]:
    """Workloads with equal terms."""
    return aligned(
        ("need", "f8", width),
        ("profile", "i8"),  # Its row of `Problem.terms`.
        ("devices", "i8"),
        ("share", "i8"),  # Thousandths of each device.
        ("group", "i8"),
        ("bit", "i8"),
        ("clash", "i8", WORDS),
        ("volume", "f8"),  # The price of its storage where that is rented.
        ("ceiling", "f8"),  # Micro-dollars an hour.
        ("budget", "f8"),  # The same, for what its budget is charged.
        ("hours", "f8"),
        ("lease_ms", "f8"),
        ("ends_ms", "f8"),  # When its lease would end, and when it is expected to.
        ("ends_hours", "f8"),
        ("count", "i8"),
        ("per_site", "i8"),  # The most replicas on one site; 0 is any number.
        ("renting", "i8"),
        ("bargain", "f8"),
        ("worth", "f8"),  # If above zero, what placing one is worth, in place of the survey's value.
    )


# What a profile of terms meets in a family of machines. `rate` is the weighted sum of the rest.
TERM = aligned(("rule", "i8"), ("rate", "f8"), ("egress", "f8"), ("latency", "f8"), ("risk", "f8"))

# What the survey finds for a class. `value` is the least that it can cost outside scarce capacity.
SURVEY = aligned(
    ("hosts", "i8", OUTPRICED + 1),
    ("offers", "i8", OUTPRICED + 1),
    ("ideal", "f8"),
    ("value", "f8"),
    ("floor", "f8"),
    ("alone", "f8"),
    ("choices", "i8"),  # How many sites the fixed rules leave it, or -1 if it can always rent.
    ("listed", "i8"),
    ("shortlist", "i8", SHORTLIST),
    ("scores", "f8", SHORTLIST),
    ("best", "i8", BEST),  # A host's row, or -2 minus a row of `supply`, or -1.
    ("best_cost", "f8", BEST),
    ("terms", "i8", (BEST, len(TERM_NAMES))),
    # The search's own.
    *[(name, "i8") for name in ("left", "head", "rank")],
    ("bid", "f8"),
)

# One workload. `site` is its row of `Problem.sites`, or -1; `origin` the row of `supply` if that is new.
JOB = aligned(*[(name, "i8") for name in ("kind", "site", "origin", "gpus", "licensed", "next")])

# A size of recent work that suits a family; `weight` is its share of all work times what one is worth.
MIX = aligned(*[(name, "f8") for name in ("load", "worth", "cpu", "memory", "share", "devices")])

# Counts of a family's hosts and offers, and its rows of `Problem.mix`.
FAMILY = aligned(*[(name, "i8") for name in ("hosts", "offers", "outpriced", "sold_out")])

RUN = aligned(
    *[
        (name, "i8")
        for name in ("stamp", "mix_stamp", "hosts", "nearby", "free", "top", "random", "work", "scan")
    ],
    *[(name, "i8") for name in ("in_order", "least_work", "most_work", "steps", "unavailable_hosts")],
    *[
        (name, "f8")
        for name in (
            "now",
            "cost_weight",
            "spread",
            "reuse",
            "tidiness",
            "load",
            "discount",
            "slivers",
            "turnover_hours",
            "total",
            "guide",
        )
    ],
    *[(name, "f8") for name in ("stake", "seed_cost", "best_cost")],
)


class Problem(NamedTuple):
    """One round. The first `run["hosts"]` rows of `sites` are hosts; the rest is room for planned machines."""

    classes: Array
    terms: Array
    sites: Array
    supply: Array
    pools: Array
    families: Array
    # Cores of recent work that would go to each family, by isolation group.
    demand: Array
    mix: Array
    run: Array


def new_sites(count: int, dims: int) -> Array:
    sites = np.zeros(count, site_dtype(max(dims, MIN_WIDTH)))
    sites["dims"], sites["group"], sites["pool"] = dims, -1, -1
    return sites


def new_classes(need: Array) -> Array:
    count, dims = need.shape
    classes = np.zeros(count, class_dtype(max(dims, MIN_WIDTH)))
    classes["need"][:, :dims] = need
    classes["devices"], classes["share"] = np.ceil(need[:, GPU] / 1000), np.minimum(need[:, GPU], 1000)
    classes["ceiling"], classes["budget"], classes["hours"], classes["count"] = np.inf, np.inf, 1, 1
    return classes


def empty_machines(capacity: Array) -> Array:
    """Sites with nothing on them. An infinite capacity is storage that is attached on demand."""
    count, dims = capacity.shape
    sites = new_sites(count, dims)
    sites["room"][:, :dims] = capacity
    sites["inverse"][:, :dims] = 1 / np.where(capacity > 0, capacity, np.inf)
    sites["open"], sites["attached"] = True, np.isinf(capacity).any(axis=1)
    sites["cores"], sites["devices"] = capacity[:, 0] / 1000, np.ceil(capacity[:, GPU] / 1000)
    sites["gpu_free"] = (np.arange(MAX_GPUS) < sites["devices"][:, None]) * np.minimum(
        capacity[:, GPU, None], 1000
    )
    return sites
