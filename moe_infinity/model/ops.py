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


class Pairing(IntEnum):
    """Which features are rotated together."""

    HALVES = 0
    NEIGHBOURS = 1
    NEIGHBOURS_TO_HALVES = 2  # neighbours, whose results are put apart


class Rule(IntEnum):
    DELTA = 0  # the channels are queries, keys and values; the norm comes before the gate
    MAMBA_2 = 1  # they are x, B and C; the gate comes first


@dataclass(frozen=True)
class Embed:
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


@dataclass(frozen=True)
class Attention:
    """From queries, keys and values. `layer` is that of its pages."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    q_norm: Norm | None = None  # of each head, or of all of them if it is that wide
    k_norm: Norm | None = None
    sinks: WeightId | None = None
    gated: bool = False  # each head's query is followed by a gate for its output


@dataclass(frozen=True)
class LatentAttention:
    """From the queries, or what `query` makes them from; a latent; and a rotary key."""

    layer: int
    heads: int
    key_size: int  # without the rotary part
    rotary_size: int
    value_size: int
    scale: float
    latent_norm: Norm
    expansion: WeightId  # makes each head's key and value from a latent
    rope: Rope | None = None
    q_norm: Norm | None = None  # before `query`
    query: Linear | None = None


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
    step_bias: WeightId  # [heads]
    rates: WeightId  # [heads]: the state decays by e^(rate * step)
    norm_weights: WeightId  # [heads * value_width]
    norm_width: int
    eps: float
    beta_columns: WeightId | None = None  # [heads], for the delta rule
    skips: WeightId | None = None  # [heads], for Mamba
    least_step: float = 0
    most_step: float = math.inf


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
class Add:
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
    | Activation
    | Attention
    | LatentAttention
    | Scan
    | Route
    | Experts
    | Add
    | Divide
    | SelectRows
    | AllReduce
)
