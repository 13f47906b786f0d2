"""The arena and its settings."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tenonrt import ArenaExtendStrategy, InvalidArgument, OrtArenaCfg
from tenonrt._memory.arena import MAX_IDLE_RUNS, Arena
from tenonrt.plugin import Block

KIB = 1 << 10
MIB = 1 << 20


class AddressOnlyDevice:
    """A device whose memory is never touched, so it need not exist."""

    arena_config = OrtArenaCfg({})

    def __init__(self, max_size=1 << 40):
        self.sizes = []
        self._max_size = max_size

    def allocate(self, size):
        if size > self._max_size:
            raise MemoryError
        self.sizes.append(size)
        return Block(len(self.sizes) << 40, size, None)


def get_chunk_sizes(*requests, **settings):
    """The sizes of the chunks, in KiB, that an arena takes to lend all of those at once."""
    device = AddressOnlyDevice()
    arena = Arena(device, OrtArenaCfg(settings))
    for size in requests:
        arena.take(size * KIB)
    return [size // KIB for size in device.sizes]


def simulate_run(arena, *sizes):
    for block in [arena.take(size) for size in sizes]:
        arena.give_back(block)
    arena.finish_run()


def test_each_setting_decides_the_chunks():
    assert get_chunk_sizes(1, 300, 3000, 2000) == [1024, 4096, 8192]
    assert get_chunk_sizes(1, 300, 3000, arena_extend_strategy=ArenaExtendStrategy.kSameAsRequested) == [1, 300, 3000]
    assert get_chunk_sizes(1, 300, initial_chunk_size_bytes=100 * KIB) == [100, 400]
    assert get_chunk_sizes(3000, 2000, 5000, max_power_of_two_extend_bytes=3500 * KIB) == [3500, 3500, 5000]
    assert get_chunk_sizes(3000, max_mem=3100 * KIB) == [3100]


@pytest.mark.parametrize(("dead", "allocated"), [(-1, MIB), (100 * KIB, 600 * KIB)])
def test_a_gap_is_split_where_too_much_of_it_would_be_dead(dead, allocated):
    assert Arena(AddressOnlyDevice(), OrtArenaCfg(0, -1, -1, dead)).take(600 * KIB).size == allocated


def test_shrinking_frees_unused_chunks_and_restarts_growth():
    device = AddressOnlyDevice()
    arena = Arena(device, OrtArenaCfg({"initial_growth_chunk_size_bytes": 3 * MIB}))
    kept = arena.take(MIB)
    simulate_run(arena, 8 * MIB)
    arena.shrink()
    assert arena.statistics()._asdict() == {
        "in_use": MIB, "reserved": MIB, "peak": 9 * MIB, "allocations": 2, "extensions": 2, "shrinkages": 1,
    }  # fmt: skip
    assert arena.take(1).address != kept.address and device.sizes[-1] == 3 * MIB


def test_max_mem_counts_only_what_is_still_needed():
    arena = Arena(AddressOnlyDevice(), OrtArenaCfg(10 * MIB, -1, -1, -1))
    simulate_run(arena, 3 * MIB, 3 * MIB)
    held = arena.take(9 * MIB)
    with pytest.raises(MemoryError, match=f"{2 * MIB} bytes are needed, but the arena's max_mem is {10 * MIB}"):
        arena.take(2 * MIB)
    arena.give_back(held)
    simulate_run(arena, 2 * MIB)


def test_a_device_that_cannot_double_is_asked_for_the_request_alone():
    assert Arena(AddressOnlyDevice(max_size=6 * MIB)).take(5 * MIB).size == 5 * MIB


@pytest.mark.parametrize("overlapping", [False, True])
def test_a_chunk_is_freed_once_runs_stop_needing_it(overlapping):
    arena = Arena(AddressOnlyDevice())
    for _ in range(3):
        simulate_run(arena, 64 * MIB)
        for _ in range(MAX_IDLE_RUNS - 2):
            simulate_run(arena, 10)
    assert arena.statistics().extensions == 1
    held = arena.take(10)
    for _ in range(5):
        if not overlapping:
            arena.give_back(held)
            arena.finish_run()
        earlier = held
        held = arena.take(10)
        if overlapping:
            arena.give_back(earlier)
            arena.finish_run()
    assert arena.statistics().reserved == MIB


@pytest.mark.parametrize("strategy", ArenaExtendStrategy)
def test_a_run_that_repeats_soon_needs_no_new_chunk(strategy):
    for seed in range(30):
        rng = random.Random(seed)
        arena = Arena(AddressOnlyDevice(), OrtArenaCfg(0, strategy, -1, -1))
        steps = [(rng.randrange(4), rng.randrange(1 << rng.randrange(10, 26))) for _ in range(12)]
        counts = []
        for _ in range(3 * MAX_IDLE_RUNS):
            held = {}
            for slot, size in steps:
                if slot in held:
                    arena.give_back(held[slot])
                held[slot] = arena.take(size)
            for block in held.values():
                arena.give_back(block)
            arena.finish_run()
            counts.append(arena.statistics().extensions)
        assert counts[-1] == counts[MAX_IDLE_RUNS + 8], seed
        assert arena.statistics().reserved <= max(4 * arena.statistics().peak, MIB), seed


def test_threads_never_hold_the_same_bytes():
    arena = Arena(AddressOnlyDevice())
    live = {}

    def run_worker(seed):
        rng = random.Random(seed)
        for _ in range(300):
            size = rng.randrange(1 << rng.randrange(23))
            block = live[seed] = arena.take(size)
            assert block.size >= size and block.address % 64 == 0
            spans = sorted(item[:2] for item in live.copy().values())
            assert all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))
            arena.give_back(live.pop(seed))
            (arena.shrink if rng.random() < 0.05 else arena.finish_run)()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_worker, range(4)))
    assert arena.statistics()[::3] == (0, 1200)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"most": 1}, "no setting 'most'"), ({"arena_extend_strategy": 2}, "from 0 to 1"), ({"max_mem": "1G"}, "'1G'")],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(InvalidArgument, match=message):
        OrtArenaCfg(settings)
