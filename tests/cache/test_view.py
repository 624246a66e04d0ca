"""What the cache shows of itself."""

import numpy as np
import torch

from harness import PROMPTS
from moe_infinity import MoE

CACHED, USED, READ = 1, 2, 4


def test_it_shows_the_last_routes_and_reads_until_they_fade(checkpoint, reference):
    ids = torch.tensor([PROMPTS[0][:1]])
    routers = reference(ids, output_router_logits=True).router_logits
    chosen = [8 * at + x for at, each in enumerate(routers) for x in each[0].topk(2).indices]
    with MoE(checkpoint, prefetch=False) as model:
        cache = model._model.pager.cache
        cache.switch(cache.supply)  # which empties it
        assert not cache.view(60).any()
        model(ids)
        flags = cache.view(60)
        assert set(np.flatnonzero(flags & USED)) == set(map(int, chosen))
        assert set(np.flatnonzero(flags & READ)) == set(map(int, chosen))
        assert np.count_nonzero(flags & CACHED) == len(chosen)
        model(ids)
        assert (cache.view(60) == flags & (CACHED | USED)).all()
        assert (cache.view(-1) == flags & CACHED).all()
