"""One layer's experts with a GPU: most run there, and some on the CPU at the same time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.kernels.experts import ExpertSpec, SharedExpert
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.reference import Kernels, mix
from moe_infinity.kernels.router import Router
from moe_infinity.layers.experts import Experts, RowChoice


class DeviceExperts(Experts):
    """The host waits for the device when it reads the routes, and never for an expert's result."""

    def __init__(
        self,
        pager: TieredPager,
        layer: int,
        kernels: Kernels,
        spec: ExpertSpec,
        observe: Callable[[list[list[int]]], None],
        next_router: tuple[int, Router] | None,
        wanted: RowChoice,
        on_host: tuple[Kernels, ExpertSpec],
    ) -> None:
        super().__init__(pager, layer, kernels, spec, observe, next_router, wanted)
        self._tiers, (self._host_kernels, self._host_spec) = pager, on_host

    def _compute(
        self,
        x: Tensor,
        routes: Tensor,
        chosen: list[list[int]],
        counts: Mapping[int, int],
        shares: Tensor,
        shared: SharedExpert | None,
    ) -> Tensor:
        pager, first, (tokens, top_k) = self._tiers, self._offset, routes.shape
        pairs = defaultdict(list)  # key -> its places in [T * K]
        for at, expert in enumerate(itertools.chain.from_iterable(chosen)):
            pairs[first + expert].append(at)
        outputs = x.new_zeros(tokens * top_k, x.shape[1])

        def launch(batch: Mapping[int, WeightBuffer]) -> None:
            index = torch.tensor([at for key in batch for at in pairs[key]])
            index = index.to(x.device, non_blocking=True)
            outputs[index] = self._kernels.apply(
                self.spec,
                x[index // top_k],
                routes.flatten()[index],
                list(batch.values()),
                [counts[key] for key in batch],
            )

        on_host = pager.for_host(counts)
        on_device = counts.keys() - on_host
        with pager.fetch(on_device) as arriving:
            # Copies need the host's slots too, so none is waited for while these are held.
            with pager.host.fetch(on_host) as here:
                self._look_ahead(x)
                if on_host:
                    host_x = x.cpu()  # before the launch, or it would wait for that
                    if any(key in pager.cache.present for key in on_device):
                        launch(next(arriving))
                    done = host_x.new_empty(tokens, top_k, x.shape[1])
                    for batch in here:
                        ready = {key - first: weights for key, weights in batch.items()}
                        self._host_kernels.experts(
                            self._host_spec, host_x, torch.tensor(chosen), ready, done
                        )
                    index = torch.tensor([at for key in on_host for at in pairs[key]])
                    outputs[index.to(x.device, non_blocking=True)] = done.flatten(0, 1)[index].to(
                        x.device, non_blocking=True
                    )
                    pager.promote(on_host)
            for batch in arriving:
                launch(batch)
        return mix(outputs.view(tokens, top_k, -1), shares)
