"""The small kernels around a layer's experts. In torch, each would be several launches."""

import triton
import triton.language as tl


@triton.jit
def choose(
    logits: tl.tensor,
    correction: tl.tensor,
    routes: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    """One token's best experts, by a softmax or a sigmoid. Scores that are not numbers come last,
    so the routes are distinct experts whatever the logits."""
    token, expert = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    x = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(x)
    choice = scores
    if correction is not None:
        choice += tl.load(correction + expert, expert < EXPERTS, 0.0)
    choice = tl.where(expert < EXPERTS, tl.where(choice > -1e30, choice, -1e30), -float("inf"))
    rank = tl.full(expert.shape, TOP_K, tl.int32)
    for k in range(TOP_K):
        rank = tl.where(expert == tl.argmax(choice, 0), k, rank)
        choice = tl.where(rank < TOP_K, -float("inf"), choice)
    if NORMALISE:
        scale /= tl.sum(tl.where(rank < TOP_K, scores, 0.0)) + 1e-20
    tl.store(routes + token * TOP_K + rank, expert, rank < TOP_K)
    tl.store(weights + token * TOP_K + rank, scores * scale, rank < TOP_K)


@triton.jit(
    do_not_specialize=["weights_stride", "done_stride"], do_not_specialize_on_alignment=["done"]
)
def mix(
    results: tl.tensor,
    weights: tl.tensor,
    done: tl.tensor,
    rest: tl.tensor,
    out: tl.tensor,
    weights_stride: tl.tensor,
    done_stride: tl.tensor,
    hidden: tl.tensor,
    TOP_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The sum of a token's results that are `done`, in the router's order, and of the `rest`. The
    grid is [T, H / STEP]."""
    token, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    total = tl.zeros((STEP,), tl.float32)
    for k in tl.static_range(TOP_K):
        visit = token * TOP_K + k
        is_done = tl.load(done + visit * done_stride) > 0
        result = tl.load(results + visit * hidden + d, (d < hidden) & is_done, 0.0)
        if weights is not None:
            result *= tl.load(weights + token * weights_stride + k)
        total += result
    if rest is not None:
        total += tl.load(rest + token * hidden + d, d < hidden)
    tl.store(out + token * hidden + d, total, d < hidden)


@triton.jit(do_not_specialize=["size"])
def move(source: tl.tensor, target: tl.tensor, size: tl.tensor, STEP: tl.constexpr) -> None:
    """Words between pinned memory and the device. In a graph, a copy would wait for another engine
    of the GPU, and a kernel does not."""
    at = tl.program_id(0) * STEP + tl.arange(0, STEP)
    tl.store(target + at, tl.load(source + at, at < size), at < size)
