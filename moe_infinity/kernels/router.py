"""Choose each token's experts, in torch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.experts import FUNCTIONS
from moe_infinity.model.ops import Function, Router

Chooser = Callable[[Router, Tensor, Tensor | None], tuple[Tensor, Tensor]]


def route(
    router: Router,
    weights: Mapping[str, Any],
    x: Tensor,
    residual: Tensor | None = None,
    tokens: Tensor | None = None,
    *,
    plainly: Chooser | None = None,
) -> tuple[Tensor, Tensor]:
    """For [T, H]: each token's experts, best first, and their routing weights. Both are [T, K].
    `plainly` stands in for `choose` where a softmax or a sigmoid decides among all experts."""
    if router.norm:
        assert residual is not None
        x = F.rms_norm(residual, residual.shape[1:], weights[router.norm.weight], router.norm.eps)
    logits = F.linear(x, weights[router.weight], weights[router.bias] if router.bias else None)
    correction = weights[router.correction] if router.correction else None
    is_plain = router.top_groups == router.groups and not router.table
    if plainly and is_plain and router.scoring in (Function.SOFTMAX, Function.SIGMOID):
        routes, routing_weights = plainly(router, logits[:, : router.experts], correction)
        routing_weights = _with_shared(router, logits, routing_weights)
    else:
        given = weights[router.table][tokens] if router.table else None
        routes, routing_weights = choose(router, logits, correction, given)
    if router.expert_scales:
        routing_weights[:, : router.top_k] *= weights[router.expert_scales][routes]
    return routes, routing_weights


def choose(
    router: Router, logits: Tensor, correction: Tensor | None, given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    scores = FUNCTIONS[router.scoring](logits[:, : router.experts])
    choice = scores if correction is None else scores + correction
    if router.top_groups < router.groups:
        grouped = choice.unflatten(1, (router.groups, -1))
        best = grouped.topk(router.group_best).values.sum(dim=-1).topk(router.top_groups).indices
        closed = torch.full_like(grouped[..., 0], -torch.inf).scatter_(1, best, 0)
        choice = (grouped + closed[..., None]).flatten(1)
    routes = choice.topk(router.top_k).indices if given is None else given
    weights = scores.gather(1, routes)
    weights *= router.scale / (weights.sum(-1, keepdim=True) + 1e-20 if router.normalise else 1)
    return routes, _with_shared(router, logits, weights)


def _with_shared(router: Router, logits: Tensor, weights: Tensor) -> Tensor:
    if not router.shared:
        return weights
    gate = logits[:, router.experts :].sigmoid()
    return torch.cat([weights, gate if gate.numel() else torch.ones_like(weights[:, :1])], dim=1)
