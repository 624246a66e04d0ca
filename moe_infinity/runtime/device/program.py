"""A spec on a GPU. A step of decoding is recorded once for each number of streams."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moe_infinity.gpu.recording import OnHost, Recording
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.device.decode import FEW_TOKENS, run_few
from moe_infinity.runtime.device.experts import DeviceExperts
from moe_infinity.runtime.device.host import Compiler
from moe_infinity.runtime.device.memory import StepBytes
from moe_infinity.runtime.device.prefill import run_many
from moe_infinity.runtime.program import Inputs, Runtime
from moe_infinity.runtime.projections import Resident, Streamed
from moe_infinity.runtime.reference import TorchProgram
from moe_infinity.runtime.torch_experts import Routing
from moe_infinity.runtime.torch_step import TorchStep
from moe_infinity.state.batch import Batch

# These launch other kernels for each length of context, or read the tokens on the host.
_IRREGULAR = ops.CompressedAttention, ops.Compress, ops.Indexer, ops.EmbedNgrams, ops.GateNgrams
_TABLE_ROOM = 1 << 17  # numbers, of which nearly all are pages


class DeviceProgram(TorchProgram):
    def __init__(self, spec: ModelSpec, runtime: Runtime, for_host: Compiler) -> None:
        """`for_host` makes the programs of the experts that the CPU computes."""
        super().__init__(spec, runtime)
        assert runtime.gpu
        self._gpu, self._routed_layer = runtime.gpu, 0
        experts = (op for op in spec.ops if isinstance(op, ops.Experts))
        self._layers = {op.layer: DeviceExperts(op, runtime, for_host) for op in experts}
        # By the number of streams. The first such step compiles kernels and uploads their tables.
        self._recordings: dict[int, Recording | None] = {}

    def _is_regular(self, op: ops.Op) -> bool:
        match op:
            case ops.LatentAttention():
                layer, heads = self._weights[op.expansion], self._gpu.kernels.latent_heads
                return isinstance(layer, Resident) and bool(
                    heads(layer.weights, op.heads, op.key_size)
                )
            case ops.Route(router=ops.Router(table=table)):
                return table is None
        return not isinstance(op, _IRREGULAR)

    @functools.cached_property
    def step_bytes(self) -> StepBytes | None:
        """None if that grows with the context, and has to be measured."""
        is_regular = all(map(self._is_regular, self.spec.ops))
        return StepBytes(self.spec, self._weights) if is_regular else None

    @functools.cached_property
    def _can_record(self) -> bool:
        is_whole = isinstance(self.spec.ops[0], ops.Embed) and self._runtime.ranks.size == 1
        layers = (getattr(each, "stored", each) for each in self._weights.values())
        streams_dense = any(isinstance(layer, Streamed) for layer in layers)
        is_fit = is_whole and not streams_dense and self.step_bytes is not None
        return is_fit and not self._runtime.enforce_eager

    @functools.cached_property
    def _buffers(self) -> tuple[Tensor, Tensor, Tensor]:
        """What all recordings read and write: tables, embeddings and logits."""
        zeros = functools.partial(torch.zeros, device=self._gpu.device)
        hidden, logits = (zeros(FEW_TOKENS, n) for n in (self.spec.hidden, self.spec.widths()[-1]))
        return zeros(_TABLE_ROOM, dtype=torch.int64), hidden, logits

    def run(self, inputs: Inputs) -> Tensor:
        batch, count = inputs.batch, len(inputs.wanted)
        if batch and batch.singles == len(batch.tokens) == count <= FEW_TOKENS and self._can_record:
            if count in self._recordings and (logits := self._decode(inputs, batch)) is not None:
                return logits
            self._recordings.setdefault(count, None)
        return super().run(inputs)

    def _decode(self, inputs: Inputs, batch: Batch) -> Tensor | None:
        """None if its tables are too long."""
        tables, count, embed = batch.device_tables(), len(batch.tokens), self.spec.ops[0]
        if len(tables.values) > _TABLE_ROOM:
            return None
        assert isinstance(embed, ops.Embed)
        numbers, hidden, logits = self._buffers
        self._gpu.upload(tables.values, numbers)
        self._gpu.upload(super()._embed(embed, batch.tokens).numpy(), hidden)

        def record(on_host: OnHost) -> None:
            batch.uploaded = tables.place(numbers)
            step = TorchStep(inputs, self._weights, self._gpu, on_host, residual=hidden[:count])
            logits[:count].copy_(self._run(self.spec.ops[1:], step))

        if recording := self._recordings[count]:
            recording.replay()
        else:
            self._recordings[count] = Recording(self._gpu, record)
        return logits[:count].clone()

    def _embed(self, op: ops.Embed, tokens: Sequence[int]) -> Tensor:
        distinct, places = np.unique(tokens, return_inverse=True)
        rows = super()._embed(op, distinct.tolist()).to(self._gpu.device, non_blocking=True)
        return rows.index_select(0, self._gpu.upload(places))

    def _route(self, op: ops.Route, x: Tensor, step: TorchStep) -> Routing:
        """The host hears of it along with all else that the experts need."""
        self._routed_layer = op.layer
        return Routing(*step.route(op, x), is_noted=False)

    def _routed(self, op: ops.Experts, x: Tensor, routing: Routing, step: TorchStep) -> Tensor:
        step.routing = routing._replace(is_noted=True)
        run = run_few if len(x) <= FEW_TOKENS else run_many
        return run(self._layers[op.layer], x.float().contiguous(), routing, step)

    def _select(self, x: Tensor, step: TorchStep) -> Tensor:
        routing, paged = step.routing, self._runtime.paged
        if paged and routing and not routing.is_noted and len(step.inputs.wanted) < len(x):
            paged.recorder.note(self._routed_layer, routing.routes.cpu().numpy())
        return super()._select(x, step)
