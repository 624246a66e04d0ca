"""A seeded, stateful test of the cache."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from moe_infinity.cache.policy import ActivationPolicy
from moe_infinity.cache.slots import ExpertCache
from moe_infinity.memory.arena import Arena
from moe_infinity.storage.source import Layout

KEYS = st.lists(st.integers(0, 11), unique=True, max_size=8)


class Cache(RuleBasedStateMachine):
    """Each key's bytes are its own number, so a slot that is reused too early shows."""

    def __init__(self):
        super().__init__()
        self.broken = set()
        policy = ActivationPolicy([key // 4 for key in range(12)])
        self.cache = ExpertCache(Arena(12 * 4096), [Layout(4096, ())] * 12, self.load, policy)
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
        assert self.cache.resident_bytes <= slots * 4096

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


TestCache = Cache.TestCase
TestCache.settings = settings(max_examples=60, stateful_step_count=30)
