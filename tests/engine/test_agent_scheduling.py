"""An agent's preamble is computed once, and its side requests neither wait for it nor evict it."""

from array import array

import pytest
from test_scheduler import KINDS, Counting

from moe_infinity.engine.kv_capacity import KVCapacity
from moe_infinity.engine.pacing import Pacing
from moe_infinity.engine.scheduler import Scheduler
from moe_infinity.memory.footprint import Footprint
from moe_infinity.state.layout import StateLayout

CHUNK, PREAMBLE = 256, list(range(5000))
FULL, WINDOW, *_, RECURRENT = KINDS
MODELS = {"attention": [FULL], "sliding": [FULL, WINDOW], "hybrid": [FULL, RECURRENT]}


@pytest.fixture(params=MODELS)
def scheduler(request):
    """With memory for little more than one conversation."""
    layout = StateLayout(MODELS[request.param])
    footprint = Footprint(layout, 256, 16, (), CHUNK, lone_prefill_tokens=16384)
    size = footprint.least_bytes(6400)
    return Scheduler(KVCapacity.on_host(layout, footprint, lambda: size), 4)


def send(scheduler, tokens, new=4, **fields):
    sequence = Counting(
        array("i", tokens), len(tokens), len(tokens) + new, object(), None, **fields
    )
    scheduler.waiting.append(sequence)
    return sequence


def step(scheduler):
    for item in (work := scheduler.schedule()):
        for sequence in scheduler.commit(item):
            sequence.tokens.append(-1)
            if len(sequence.tokens) == sequence.length:
                scheduler.remove(sequence)
    return sum(item.end - item.begin for item in work)


def answered(scheduler, tokens, **fields):
    sequence = send(scheduler, tokens, **fields)
    while scheduler.waiting or scheduler.running:
        step(scheduler)
    return sequence


def session(scheduler, task):
    return answered(scheduler, PREAMBLE + task, branch_points=[5000], is_agents=True)


def test_a_new_session_hits_all_of_the_preamble(scheduler):
    for turns in range(1, 9):
        session(scheduler, [1] * 50 * turns)
    assert session(scheduler, [2] * 50).cached_tokens == 4992


def test_titles_do_not_evict_the_conversation(scheduler):
    session(scheduler, [1] * 100)
    for title in range(8):
        answered(scheduler, [9000 + title] * 500)
    assert session(scheduler, [1] * 150).cached_tokens >= 5100 - 32


def test_a_conversation_that_is_over_gives_way(scheduler):
    session(scheduler, [1] * 100)
    for other in range(40):
        answered(scheduler, [9000 + other] * 500)
    assert session(scheduler, [1] * 150).cached_tokens < 2500


def test_a_title_is_written_while_the_preamble_is_computed(scheduler):
    main = send(scheduler, PREAMBLE, is_agents=True)
    computed = step(scheduler)
    title = send(scheduler, [9000] * 200, new=40)
    while len(title.tokens) < title.length:
        computed += step(scheduler)
    assert len(main.tokens) == main.prompt_length
    assert computed < 6 * CHUNK


def test_a_retry_goes_on_from_where_the_prefill_had_got_to(scheduler):
    first = send(scheduler, PREAMBLE, is_agents=True)
    computed = sum(step(scheduler) for _ in range(5))
    scheduler.remove(first)
    assert answered(scheduler, PREAMBLE, is_agents=True).cached_tokens == computed > 4 * CHUNK // 2


def test_an_agent_s_chunks_grow_only_until_reading_is_hidden():
    pacing = Pacing(CHUNK)
    for _ in range(9):
        pacing.note_stalls(pacing.chunk, 1 - pacing.chunk / 1100)
    pacing.note_stalls(40, 0.9)  # a short turn says nothing of a whole chunk
    assert pacing.chunk == 1024


@pytest.mark.parametrize("shared", [48, 700])
def test_rows_that_arrive_together_compute_their_instruction_once(scheduler, shared):
    rows = [send(scheduler, PREAMBLE[:shared] + [-row] * 40, new=1) for row in range(1, 13)]
    computed = 0
    while scheduler.waiting or scheduler.running:
        computed += step(scheduler)
    reused = shared - shared % 16
    assert [row.cached_tokens for row in rows] == [0] + [reused] * 11
    assert computed == 12 * (shared + 40) - 11 * reused


def test_a_prompt_waits_for_no_other_s_salt_nor_for_a_far_longer_one(scheduler):
    send(scheduler, PREAMBLE[:300])
    send(scheduler, [*PREAMBLE[:100], -1]).cache_salt = "own"
    send(scheduler, [*PREAMBLE[:50], -1])
    assert len(scheduler.schedule()) == 3
