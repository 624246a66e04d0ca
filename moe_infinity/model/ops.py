"""The ops that a model is made of. Weights are named by id.

Each op takes the last one's result, [T, width]. `Embed` starts the residual stream, and `Add` adds
to it; their result is that stream. The numbers of the enums are those of the C core.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

WeightId = str


class Function(IntEnum):
    SOFTMAX = -1  # only for a router's scores
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    RELU = 3
    RELU_SQUARED = 4
    SIGMOID = 5
    SQRT_SOFTPLUS = 6
    TANH = 7


class Pairing(IntEnum):
    """Which features are rotated together."""

    HALVES = 0
    NEIGHBOURS = 1
    NEIGHBOURS_TO_HALVES = 2  # neighbours, whose results are put apart


class Rule(IntEnum):
    DELTA = 0  # the channels are queries, keys and values; the norm comes before the gate
    MAMBA_2 = 1  # they are x, B and C; the gate comes first
    DELTA_BY_CHANNEL = 2  # each feature of a key has a step of its own, as in Kimi's


class Pooling(IntEnum):
    """How a group of tokens' keys become one entry."""

    NONE = 0
    MEAN = 1
    GATED = 2  # a key is followed by gates, whose softmax over the group weighs each feature


@dataclass(frozen=True)
class Embed:
    """A residual of several streams gets a copy in each."""

    table: WeightId
    scale: float = 1


@dataclass(frozen=True)
class Norm:
    """RMSNorm."""

    weight: WeightId
    eps: float


@dataclass(frozen=True)
class Linear:
    """Layers whose outputs lie side by side. A rank that has only those from `first_output` on
    leaves the others zero."""

    weights: tuple[WeightId, ...]
    outputs: int
    bias: WeightId | None = None
    first_output: int = 0
    groups: int = 1  # each has its own share of the inputs and of the outputs


@dataclass(frozen=True)
class LowRank:
    """A factored projection's second half. Its outputs replace `inputs` columns from `first`."""

    first: int
    inputs: int
    linear: Linear
    norm: Norm | None = None  # between the halves


@dataclass(frozen=True)
class Reorder:
    columns: WeightId  # for each of the result's, that of its input


@dataclass(frozen=True)
class Activation:
    """The default is SwiGLU."""

    function: Function = Function.SILU
    gated: bool = True  # its input is a gate, which the function takes, and an `up` to multiply by
    interleaved: bool = False  # the two alternate, where otherwise all gates come first
    sharpness: float = 1  # SiLU is x * sigmoid(sharpness * x)
    limit_before: float = math.inf  # the most that goes into the function
    limit_after: float = math.inf  # and that comes out
    up_limit: float = math.inf  # on both sides
    up_offset: float = 0


@dataclass(frozen=True)
class Rope:
    """It rotates a head's first features: a pair for each frequency."""

    frequencies: WeightId
    pairing: Pairing = Pairing.HALVES
    scale: float = 1  # of the cosines and sines
    trailing: bool = False  # it rotates the last features instead


@dataclass(frozen=True)
class Temperature:
    """Queries are multiplied by 1 + scale * log(1 + (position + offset) // length)."""

    scale: float
    length: int
    offset: int = 0


@dataclass(frozen=True)
class Attention:
    """From queries, keys and values. `layer` is that of its pages."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    scale: float
    rope: Rope | None = None
    value_scale: float = 1
    q_norm: Norm | None = None  # of each head, or of all of them if it is that wide
    k_norm: Norm | None = None
    v_norm: Norm | None = None  # of each head
    sinks: WeightId | None = None
    gated: bool = False  # each head's query is followed by a gate for its output
    values_are_keys: bool = False  # as they are before their norm; the input has no values
    temperature: Temperature | None = None
    most_seen: int = 0  # if not 0, a token sees only what the last `Indexer` chose: up to so many


@dataclass(frozen=True)
class LatentAttention:
    """Its input begins with the queries, and ends with a latent and a rotary key."""

    layer: int
    heads: int
    key_size: int  # without the rotary part
    rotary_size: int
    value_size: int
    scale: float
    latent_norm: Norm
    expansion: WeightId  # makes each head's key and value from a latent
    rope: Rope | None = None
    temperature: Temperature | None = None
    most_seen: int = 0


@dataclass(frozen=True)
class CompressedAttention:
    """DeepSeek-V4's: over a window, and over its layer's compressed entries. Its input begins with
    the queries, and ends with one head that is both key and value."""

    layer: int
    heads: int
    head_size: int
    scale: float
    rope: Rope  # which is undone on the result
    q_norm: Norm
    kv_norm: Norm
    sinks: WeightId
    has_entries: bool
    most_seen: int = 0  # of the entries


@dataclass(frozen=True)
class LayerNorm:
    weight: WeightId
    bias: WeightId
    eps: float


@dataclass(frozen=True)
class Compress:
    """Stores an entry for each `group` of tokens, from keys at `column`. Passes its input on."""

    layer: int
    column: int
    width: int  # of an entry
    for_indexer: bool = True
    pooling: Pooling = Pooling.NONE
    group: int = 1
    overlaps: bool = False  # a key is twice as wide, and its first half is for the next group
    position_bias: WeightId | None = None  # [group, a key's width], of the gates
    key_norm: LayerNorm | None = None
    entry_norm: Norm | None = None
    rope: Rope | None = None  # by the position of a group's first token


@dataclass(frozen=True)
class Indexer:
    """Chooses the entries that score best for each token, and passes its input on. A score is the
    sum over the heads of relu(query . entry), each times a weight if the input has those.

    With `block`, each head chooses for a KV head of its own, and chooses whole blocks of so many
    positions, by their largest query . entry."""

    layer: int
    column: int  # of the queries
    heads: int
    width: int
    budget: int  # entries, or blocks
    weights_column: int = -1
    norm: Norm | None = None
    rope: Rope | None = None
    spread: int = 1  # an entry stands for so many positions; those that have none yet are seen too
    block: int = 0
    last_blocks: int = 0  # that are always among the chosen

    @property
    def choices(self) -> int:
        return self.heads if self.block else 1


@dataclass(frozen=True)
class Scan:
    """A recurrent mixer between its projections: convolution, scan, gate and norm. Columns are
    places in a token's input."""

    layer: int
    rule: Rule
    heads: int
    groups: int  # of heads that share their keys and queries, or B and C
    key_width: int
    value_width: int
    run_columns: WeightId  # of each equal run of the convolution's channels
    gate_columns: WeightId  # [heads]
    step_columns: WeightId  # [heads]
    conv_weights: WeightId  # [taps, channels]
    conv_bias: WeightId  # [channels]
    step_bias: WeightId  # for each step
    rates: WeightId  # [heads]: the state decays by e^(rate * step)
    norm_weights: WeightId  # [heads * value_width]
    norm_width: int
    eps: float
    beta_columns: WeightId | None = None  # [heads], for the delta rule
    skips: WeightId | None = None  # [heads], for Mamba
    least_step: float = 0
    most_step: float = math.inf
    gating: Function = Function.SILU
    least_exponent: float = 0  # if not 0, the decay's is this times a sigmoid of the step


@dataclass(frozen=True)
class Router:
    weight: WeightId  # [E, H], with one more row if a shared expert has a gate
    experts: int
    top_k: int
    bias: WeightId | None = None  # of the logits
    scoring: Function = Function.SOFTMAX
    correction: WeightId | None = None  # added to the scores for the choice alone
    groups: int = 1
    top_groups: int = 1  # that experts are chosen from
    group_best: int = 1  # a group's score is the sum of so many of its best
    normalise: bool = True  # the routing weights, to a sum of one
    scale: float = 1
    shared: bool = False  # the routing weights have a last column for a shared expert
    expert_scales: WeightId | None = None  # [E], of the routing weights
    norm: Norm | None = None  # with one, it reads the residual stream and not the last result
    table: WeightId | None = None  # [V, K]: a token's id chooses, and scores only weigh

    def __post_init__(self) -> None:
        size, spare = divmod(self.experts, self.groups)
        if spare or self.group_best > size or self.top_k > self.top_groups * size:
            raise ValueError("a router cannot choose so many experts from such groups")


@dataclass(frozen=True)
class Route:
    """Chooses each token's experts for the next `Experts`, and passes its input on. `layer` is the
    cache's. Without a router, the caller gives the routes."""

    layer: int
    router: Router | None = None


@dataclass(frozen=True)
class Mlp:
    up: Linear
    activation: Activation
    down: Linear


@dataclass(frozen=True)
class Experts:
    """Their sum, by the routing weights. Routes to no expert of this rank add nothing."""

    layer: int
    parts: WeightId  # what they have in common: the activation, and any biases
    count: int  # over all ranks
    width: int
    shared: Mlp | None = None  # every token passes through it
    next_layer: int = 0  # whose router is asked early, for prefetching
    next_router: Router | None = None


@dataclass(frozen=True)
class Fork:
    """Sets a copy of its input aside, for a second branch. Forks do not nest."""


@dataclass(frozen=True)
class Swap:
    """Sets its input aside, and goes on with the other branch."""


@dataclass(frozen=True)
class Join:
    """The sum of both branches."""


@dataclass(frozen=True)
class HyperConnection:
    """Mixes the residual's streams into one. A weight with more than `streams` rows also gives the
    next `Add` its shares, and a doubly stochastic matrix. Without a weight, it is their mean."""

    streams: int
    weight: WeightId | None = None
    scales: WeightId | None = None  # these two have a number for each row
    bias: WeightId | None = None
    norm_eps: float = 0
    eps: float = 0
    iterations: int = 0  # of Sinkhorn's


@dataclass(frozen=True)
class GatedResidual:
    """Qwen's way to do that: the mean of the normed streams, each under a gate of low rank."""

    streams: int
    norm: Norm  # of each stream, with weights of its own
    down: Linear  # if it has more outputs than `rank`, the rest are the next `Add`'s shares
    up: Linear
    rank: int


@dataclass(frozen=True)
class EmbedNgrams:
    """For each head, a row of the table by a hash of the last two tokens, then of three, and so on.
    An n-gram does not reach back past the `separator`."""

    layer: int
    table: WeightId
    width: int  # of a row
    multipliers: tuple[int, ...]  # for each token back
    sizes: tuple[int, ...]  # of each head's part of the table
    offsets: tuple[int, ...]
    separator: int


@dataclass(frozen=True)
class GateNgrams:
    """From a key for each stream and one value: the value, gated by each key's product with its
    stream, plus a convolution of that."""

    layer: int
    streams: int
    key_norm: Norm
    query_norm: Norm
    conv_norm: Norm
    conv_weights: WeightId  # [taps, channels]
    dilation: int


@dataclass(frozen=True)
class Add:
    """A result of one stream's width goes to each, as the op that mixed them has said."""

    scale: float = 1


@dataclass(frozen=True)
class Divide:
    divisor: float


@dataclass(frozen=True)
class SelectRows:
    """From here on, only the tokens whose logits are wanted."""


@dataclass(frozen=True)
class AllReduce:
    """The sum over the ranks."""


Op = (
    Embed
    | Norm
    | Linear
    | LowRank
    | Reorder
    | Activation
    | Attention
    | LatentAttention
    | CompressedAttention
    | Compress
    | Indexer
    | Scan
    | Route
    | Experts
    | Fork
    | Swap
    | Join
    | HyperConnection
    | GatedResidual
    | EmbedNgrams
    | GateNgrams
    | Add
    | Divide
    | SelectRows
    | AllReduce
)
