"""The solver's constants. One set serves every workload; docs/benchmarks.md says how they were checked."""

# Free room

# The highest chance that room left free is used by later work.
REUSE = 0.8
# That chance is halved when the load that suits a room is this many times the room's own cores.
REUSE_HALVED_AT = 0.5
# A room sees half of that load if it lasts this many times as long as the load takes to turn over.
TURNOVERS = 6.0
# How much of a workload's cost in room goes by its plain size, and not by the sizes that it keeps out.
BY_SIZE = 0.5
# Where nothing can be rented: how much of a GPU's free part counts as usable beyond what whole workloads fill.
SLIVERS = 0.45
# Dollars an hour that stand in for a price of zero, so that free machines are still packed well.
FREE_GPU = 1e-6
FREE_CORE = 1e-8

# Run times

# The last of many runs ends later than their mean by this many times the mean error of the estimates.
SPREAD = 2.0
# Half of that is reached with this many further runs as long as the longest.
SPREAD_HALVED_AT = 2.0
# Work that outlives its estimate is expected to run on for this part of the estimate, or of its age.
OVERRUN = 0.3
# In a stream of work, later hours count for less, since holes get refilled: a run counts as this long at most.
FAR_HOURS = 48.0

# The greedy plan

# The weight of best-fit beside cost.
TIDINESS = 1e-3
# A class is worth this far from a perfect share of a machine toward a whole number of its like on one.
WHOLE_COPIES = 0.5

# Annealing. A unit of work is a few nanoseconds.

ANNEALING_TIDINESS = 0.1
# The first temperature, as a part of a machine's mean cost.
HEAT = 0.005
# How much the classes' values are shaken; how many more sites a step may take work from; how often all of it.
SHAKE, MORE_SITES, WHOLE_SITE = 0.6, 3, 0.6
OFFERS_TRIED = 12
LEAST_WORK, MOST_WORK, WORK_PER_DOLLAR = 2e5, 6e7, 3e6
# The search may take about a sixth of the time since the last placement, so that a busy stream stays quick.
WORK_PER_IDLE_MS = 20_000

# The outlook

# Shadow prices are scaled down, because arrivals come by chance and may not fill what is kept for them.
SHADOW = 0.7
# Renting is taken to cost this far from a perfect share of a machine toward one of its own.
RENTING_ALONE = 0.5
# A stream's load may grow to this many times its recent arrivals, from runs of at most this many hours.
GROWTH, LONGEST_HOURS = 10, 24
# Offers this much dearer than a class's best also count as suiting it.
NEAR = 0.15
# The part of a class's load that counts on scarce machines that suit it, even if it gets none.
OVERFLOW = 0.6
# Where nothing can be rented: what a core is worth, in GPUs.
CORE_IN_GPUS = 0.001
SIZES_KEPT = 64

# Dollars an hour on owned nodes, while their room is kept for work that spot is about to lose.
LAST_RESORT = 1000.0

# Moves

# A move has to pay within this time. Beyond it, other arrivals and moves will have changed the hosts.
HORIZON_MS = 3_600_000
# Movable work is placed as if it ran this long at most.
STAY_HOURS = 0.6
# A host is free for movable work if other work is expected to keep it this long.
KEPT_MS = 600_000
# A move also has to save this many times its handover over the work's expected rest, which may be far shorter.
HASTE = 2.0
# Each move's toll: this part of a typical workload's rent, and this many dollars an hour.
TOLL, FLAT_TOLL = 0.05, 0.005
# The toll halves once hosts are this long unchanged, and grows by this part for work that moves once an hour.
SETTLED_MS, WEARINESS = 4 * 3_600_000, 0.35
# A free GPU is worth this many times what one arrival would draw from it, up to this part of its rent.
HOLE_USES, HOLE_PART = 1.7, 0.8
# That hope fades over this time without an arrival.
HOLE_KEPT_MS = 7_200_000
# The first temperature, as a part of a workload's rent.
MOVING_HEAT = 0.03
WORK_PER_MOVER, MOST_MOVING_WORK = 4000, 450_000
