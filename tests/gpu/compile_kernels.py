"""Compile the kernels as they would be launched, for one architecture. This needs no GPU.

With `--all` it leaves no size out. It prints a line of JSON about each one's machine code.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from kernel_cases import Context, multiply, random_experts, scan
from triton.backends.compiler import GPUTarget

from moe_infinity.kernels.device.launches import TritonKernels
from moe_infinity.kernels.encodings import TRAITS, Encoding
from moe_infinity.kernels.native import narrowing
from moe_infinity.model import ops

ARCHITECTURES = 86, 89, 90
# Stored with inputs for rows: always, or by some families.
ALWAYS_TRANSPOSED = Encoding.GPTQ, Encoding.AWQ
SOMETIMES_TRANSPOSED = Encoding.BF16, Encoding.PACKED, Encoding.FP8, Encoding.Q8_0, Encoding.Q4_K
# Heads, and the sizes of keys and values.
ATTENTIONS = {
    "64": (8, 64, 64),
    "128": (4, 128, 128),
    "256": (2, 256, 256),
    "512": (2, 512, 512),
    "latent": (1, 512, 64),
}


class Compiling(TritonKernels):
    what = ""

    def _launch(self, kernel, grid, *args, **named):
        compiled = kernel.warmup(*args, grid=grid, **named)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        found = {
            "what": f"{compiled.name}, {self.what}",
            "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
            "shared": compiled.metadata.shared,
            "mma": "mma" in compiled.asm["ptx"],
            "long divisions": len(re.findall(r"(?:div|rem)\.[su]64", compiled.asm["ptx"])),
        }
        print(json.dumps(found), flush=True)


def products(kernels, encoding, transposed, is_aligned, sizes):
    experts = random_experts(
        encoding,
        257 if encoding is Encoding.FP8 and not transposed else 256,
        512,
        1,
        transposed,
        is_aligned,
    )
    for tokens, is_narrow in sizes:
        how = (
            ["transposed"] * transposed + ["unaligned"] * (not is_aligned) + ["narrow"] * is_narrow
        )
        kernels.what = " ".join([encoding.name, str(tokens), *how])
        with narrowing(is_narrow):
            multiply(kernels, torch.zeros(1, experts[0].inputs), experts, [1], tokens)


def main(architecture, is_thorough):
    target = GPUTarget("cuda", architecture, 32)
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, **driver))
    kernels, sizes = Compiling(architecture), [(1, False), (32, False), (32, True), (128, True)]
    turns = itertools.count(ARCHITECTURES.index(architecture))

    def some_sizes():
        """The rarer ones take turns among the architectures."""
        return sizes if is_thorough or next(turns) % len(ARCHITECTURES) == 0 else []

    for encoding in TRAITS:
        own = sorted({sizes[0], sizes[-1], *some_sizes()})
        products(kernels, encoding, encoding in ALWAYS_TRANSPOSED, True, own)
    for encoding, is_transposed in itertools.product(SOMETIMES_TRANSPOSED, (True, False)):
        products(kernels, encoding, is_transposed, is_transposed, some_sizes())
    for (name, shape), dtype in itertools.product(
        ATTENTIONS.items(), (torch.float16, torch.float32)
    ):
        context = Context([(3, 4), (0, 9)], *shape, dtype, "cpu", latent=name == "latent")
        kernels.what = name + " narrow" * (dtype is torch.float16)
        kernels.store(*context.new_entries(), context.kv, context.seen)
        with narrowing(dtype is torch.float16):
            queries = torch.zeros(context.tokens, 32, shape[1] + 64 * (name == "latent"))
            kernels.attend(queries, context.kv, context.seen, 1, torch.zeros(32))
    kernels.what, x = "", torch.zeros(2, 8, 128)
    kernels.rotate(x, (x[0, 0], 1e-6), ops.Rope(""), *torch.zeros(2, 2, 1, 64))
    kernels.choose(ops.Router("", 512, 10), torch.zeros(2, 512), torch.zeros(512))
    kernels.mix(x, torch.zeros(2, 8), torch.zeros(16, dtype=torch.int64), x[:, 0].clone())
    kernels.move(x, x)
    for rule in ops.Rule:
        scan(kernels, "cpu", rule, key_width=128, value_width=128)


main(int(sys.argv[1]), "--all" in sys.argv)
