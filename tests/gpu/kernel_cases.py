"""Inputs for the GPU's kernels, which tests run and compile."""

import itertools

import torch

from matrices import place, random_matrix
from moe_infinity.kernels.device.interface import LINE, KVPages, PageTables, ScanTables
from moe_infinity.kernels.device.tables import Job, MatrixTable, View
from moe_infinity.kernels.matrix import BufferMatrix, WeightBuffer
from moe_infinity.kernels.paged import PAGE_SIZE
from moe_infinity.memory.units import round_up
from moe_infinity.model import ops


def aligned(*matrices):
    """As a store has them."""
    pieces, placed = [], []
    for matrix, parts in matrices:
        offsets = []
        for part in parts:
            offsets.append(sum(map(len, pieces)))
            pieces += [part, torch.zeros(-len(part) % LINE, dtype=torch.uint8)]
        placed.append(BufferMatrix(matrix, tuple(offsets), tuple(map(len, parts))))
    return WeightBuffer(torch.cat(pieces), tuple(placed))


def random_experts(encoding, rows, cols, count, transposed=False, is_aligned=True):
    """Each has two matrices side by side."""
    lay_out = aligned if is_aligned else place
    return [
        lay_out(*(random_matrix(encoding, rows, cols, transposed) for _ in range(2)))
        for _ in range(count)
    ]


def multiply(kernels, x, experts, counts, tokens):
    """So many rows of x by the first expert, and so on, in jobs of up to so many `tokens`."""
    sizes = [round_up(len(each.buffer), LINE) for each in experts]
    base, jobs = torch.zeros(sum(sizes), dtype=torch.uint8), [Job(0, 0, 0, 0)]
    for unit, (each, end) in enumerate(zip(experts, itertools.accumulate(counts), strict=True)):
        offset = sum(sizes[:unit])
        base[offset : offset + len(each.buffer)] = each.buffer
        firsts = range(end - counts[unit], end, tokens)
        jobs += [Job(unit, offset, first, min(tokens, end - first)) for first in firsts]
    table = MatrixTable([[*map(View, each.placed)] for each in experts], x.device)
    return kernels.multiply(x, table, base.to(x.device), torch.tensor(jobs).to(x.device), tokens)


class Context:
    """Sequences in shuffled pages, of which each adds its last tokens. The rest is not a number."""

    def __init__(self, spans, heads, key_size, value_size, dtype, device, window=0, latent=False):
        """`spans` has each sequence's first new position, and its length."""
        lines = [
            round_up(heads * PAGE_SIZE * x * dtype.itemsize, LINE) for x in (key_size, value_size)
        ]
        self.kv = KVPages(1, 1 + lines[0] // LINE, heads, key_size, value_size, dtype, latent)
        counts = [-(-end // PAGE_SIZE) for _, end in spans]
        memory = torch.full((sum(counts), LINE + sum(lines)), 255, dtype=torch.uint8)
        order, self.spans, self.window = torch.randperm(len(memory)), spans, window
        self.entries = [
            [torch.randn(heads, end, size).to(dtype) for size in (key_size, value_size)]
            for _, end in spans
        ]
        for table, (begin, _), both in zip(order.split(counts), spans, self.entries, strict=True):
            for field, x in zip(self.kv[:2], both, strict=True):
                own = memory[:, field * LINE :][:, : heads * PAGE_SIZE * x[0, 0].nbytes]
                at = torch.arange(begin)
                own = own.view(dtype).unflatten(1, (heads, PAGE_SIZE, -1))
                own[table[at // PAGE_SIZE], :, at % PAGE_SIZE] = x[:, :begin].transpose(0, 1)
        self._memory = memory.to(device)
        firsts = itertools.accumulate(counts, initial=0)
        tokens = [(first, at) for first, x in zip(firsts, spans, strict=False) for at in range(*x)]
        lengths = [end - begin for begin, end in spans]
        fields = (
            ((self._memory.data_ptr() + order * memory.shape[1]) // LINE).tolist(),
            [first for first, _ in tokens],
            [0, *itertools.accumulate(lengths)],
            [max(0, at + 1 - window) if window else 0 for _, at in tokens],
            [at + 1 for _, at in tokens],
        )
        tensors = (torch.tensor(each).to(device) for each in fields)
        self.seen, self.tokens = PageTables(*tensors, lengths.count(1), max(lengths)), len(tokens)

    def new_entries(self):
        """The step's keys and values."""
        each = zip(self.entries, self.spans, strict=True)
        new = [[x[:, begin:].float() for x in both] for both, (begin, _) in each]
        return [torch.cat(x, dim=1).to(self._memory.device) for x in zip(*new, strict=True)]


def scan(kernels, device, rule, heads=4, groups=2, key_width=6, value_width=10):
    """A token, a new prompt, and a later chunk with a snapshot. Returns results and states."""
    op = ops.Scan(0, rule, heads, groups, key_width, value_width, *[""] * 8, value_width, 0)
    channels, tokens = 2 * groups * key_width + heads * value_width, 24
    conv_lines = round_up(4 * channels * 4, LINE) // LINE
    lines = conv_lines + round_up(4 * heads * key_width * value_width, LINE) // LINE
    memory = torch.randn(4, lines * LINE // 4).to(device)
    slots = [memory.data_ptr() // LINE + lines * at for at in range(4)]
    fields = (
        [0, 1, 4, tokens],
        slots[:3],
        [7, 0, 9],
        [slots[3] * (t == 5) for t in range(tokens)],
        [],
    )
    states = ScanTables(*(torch.tensor(x, dtype=torch.int64).to(device) for x in fields))
    each = key_width if rule is ops.Rule.DELTA_BY_CHANNEL else 1
    shapes = (tokens, channels), (4, channels), (channels,), (tokens, heads, each), (tokens, heads)
    x, weights, bias, decays, gains = (torch.randn(shape).to(device) for shape in shapes)
    mixed = kernels.convolve(x, weights, bias, 0, states)
    y = kernels.scan(op, mixed, decays.sigmoid(), gains.sigmoid(), conv_lines, states)
    return mixed.cpu(), y.cpu(), memory.cpu()
