"""A recurrent mixer's convolution and scan. A program takes one sequence's tokens in turn.

States are given by their addresses, as pages are. An address of 0 stands for no snapshot.
"""

import triton
import triton.language as tl

_TABLES = ["bounds", "slots", "begins", "snapshots"]  # slices of one upload


@triton.jit
def _state_at(slot: tl.tensor, field: tl.tensor) -> tl.tensor:
    return ((slot + field) * 64).to(tl.pointer_type(tl.float32))


@triton.jit(do_not_specialize=["field"], do_not_specialize_on_alignment=_TABLES)
def convolve(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    bounds: tl.tensor,
    slots: tl.tensor,
    begins: tl.tensor,
    snapshots: tl.tensor,
    field: tl.tensor,
    channels: tl.tensor,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """And SiLU, on a grid of [S, channels / STEP]. The state has each channel's last inputs."""
    sequence = tl.program_id(0)
    first, end = tl.load(bounds + sequence), tl.load(bounds + sequence + 1)
    channel = (tl.program_id(1) * STEP + tl.arange(0, STEP))[None, :, None]
    tap = tl.arange(0, triton.next_power_of_2(TAPS))[None, None, :]
    inside, place = (channel < channels) & (tap < TAPS), channel * TAPS + tap
    own, has_state = _state_at(tl.load(slots + sequence), field), tl.load(begins + sequence) > 0
    taps = tl.load(weights + tap * channels + channel, inside, 0.0)
    for start in range(first, end, TOKENS):
        token = (start + tl.arange(0, TOKENS))[:, None, None]
        wanted, back = inside & (token < end), token + tap - (TAPS - 1) - first
        window = tl.load(x + (first + back) * channels + channel, wanted & (back >= 0), 0.0)
        window += tl.load(own + channel * TAPS + TAPS + back, wanted & (back < 0) & has_state, 0.0)
        total = tl.sum(window * taps, 2, keep_dims=True)
        total += tl.load(bias + channel, channel < channels, 0.0)
        is_real = (token < end) & (channel < channels)
        tl.store(y + token * channels + channel, total * tl.sigmoid(total), is_real)
        tl.debug_barrier()  # all threads have read the state
        snapshot = tl.load(snapshots + token, token < end, 0)
        tl.store(_state_at(snapshot, field) + place, window, wanted & (snapshot != 0))
        tl.store(own + place + 0 * token, window, inside & (token == end - 1))


@triton.jit(do_not_specialize=["field"], do_not_specialize_on_alignment=_TABLES)
def scan(
    x: tl.tensor,
    decays: tl.tensor,
    gains: tl.tensor,
    y: tl.tensor,
    bounds: tl.tensor,
    slots: tl.tensor,
    begins: tl.tensor,
    snapshots: tl.tensor,
    field: tl.tensor,
    GROUPS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DECAYS: tl.constexpr,
    DELTA: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """By the DELTA rule or Mamba-2's, on a grid of [S, heads, VALUE / STEP]. A head has one of the
    DECAYS, or one for each feature of a key. Its part of the state stays in registers."""
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    k = tl.arange(0, triton.next_power_of_2(KEY))[None, :]
    v = (tl.program_id(2) * STEP + tl.arange(0, STEP))[:, None]
    group, keys = head // (heads // GROUPS) * KEY + k, GROUPS * KEY
    if DELTA:
        query_at, key_at, value_at, place = group, keys + group, 2 * keys, k * VALUE + v
    else:
        key_at, value_at, place = heads * VALUE + group, 0, v * KEY + k
        query_at = key_at + keys
    inside, place = (k < KEY) & (v < VALUE), head * KEY * VALUE + place
    own = _state_at(tl.load(slots + sequence), field) + place
    state = tl.load(own, inside & (tl.load(begins + sequence) > 0), 0.0)
    for token in range(tl.load(bounds + sequence), tl.load(bounds + sequence + 1)):
        row, at = x + token * (2 * keys + heads * VALUE), token * heads + head
        query, key = tl.load(row + query_at, k < KEY, 0.0), tl.load(row + key_at, k < KEY, 0.0)
        value = tl.load(row + value_at + head * VALUE + v, v < VALUE, 0.0)
        state *= (
            tl.load(decays + at) if DECAYS == 1 else tl.load(decays + at * KEY + k, k < KEY, 0.0)
        )
        if DELTA:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            value -= tl.sum(state * key, 1, keep_dims=True)
        state += value * tl.load(gains + at) * key
        tl.store(y + at * VALUE + v, tl.sum(state * query, 1, keep_dims=True), v < VALUE)
        snapshot = tl.load(snapshots + token)
        if snapshot != 0:
            tl.store(_state_at(snapshot, field) + place, state, inside)
    tl.store(own, state, inside)
