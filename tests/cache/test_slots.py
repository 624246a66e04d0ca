"""A seeded, stateful test of the cache."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from moe_infinity.cache.policy import ActivationPolicy
from moe_infinity.cache.slots import ExpertCache
from moe_infinity.memory.arena import Arena
from moe_infinity.storage.source import Layout

KEYS = st.lists(st.integers(0, 11), unique=True, max_size=8)
LAYOUTS = [Layout(4096 * (2, 1, 3)[key // 4], ()) for key in range(12)]


class Cache(RuleBasedStateMachine):
    """Each key's bytes are its own number, so a slot that is reused too early shows."""

    def __init__(self):
        super().__init__()
        self.broken = set()
        policy = ActivationPolicy([key // 4 for key in range(12)])
        self.cache = ExpertCache(Arena(24 * 4096), LAYOUTS, self.load, policy)
        self.cache.resize(3)

    def load(self, key, buffer):
        buffer.fill_(255)
        if key in self.broken:
            raise OSError(key)
        buffer.fill_(key)

    @rule(keys=KEYS, guesses=KEYS, abandon=st.booleans())
    def fetch(self, keys, guesses, abandon):
        self.cache.begin_step(1, 1)
        self.cache.observe(0, dict.fromkeys(keys, 1), 1)
        seen = []
        try:
            with self.cache.fetch(keys) as batches:
                for batch in batches:
                    self.cache.expect(guesses)
                    assert all((weights.buffer == key).all() for key, weights in batch.items())
                    seen += batch
                    if abandon:
                        return
        except OSError as error:
            seen, keys = [error.args[0] in self.broken.intersection(keys)], [True]
        assert sorted(seen) == sorted(keys)

    @rule(slots=st.integers(1, 12))
    def resize(self, slots):
        self.cache.resize(slots)
        assert self.cache.resident_bytes <= (2 * slots + 1) * 4096

    @rule()
    def switch(self):
        self.cache.switch(LAYOUTS, self.load)

    @rule(keys=KEYS)
    def warm(self, keys):
        self.cache.warm(keys)

    @rule(key=st.integers(0, 3))
    def break_key(self, key):
        self.broken.add(key)

    @invariant()
    def slots_add_up(self):
        census = self.cache.census()
        assert census.pop("pinned") == 0
        assert sum(census.values()) == self.cache.capacity

    def teardown(self):
        self.cache.close()


def test_experts_of_different_sizes_waste_no_memory():
    sizes = [4096 * (3 if key < 40 else 1) for key in range(120)]
    policy = ActivationPolicy([key // 40 for key in range(120)])
    cache = ExpertCache(Arena(sum(sizes)), [Layout(x, ()) for x in sizes], lambda *_: None, policy)
    cache.resize(cache.slots_in(sum(sizes) // 2))
    for key in range(20):
        with cache.fetch([key, 40 + key, 80 + key]) as batches:
            list(batches)
    assert sum(sizes[key] for key in cache.present) == sum(sizes) // 2
    cache.close()


TestCache = Cache.TestCase
TestCache.settings = settings(max_examples=60, stateful_step_count=30)
