"""Checkpoints that only their bytes tell apart."""

import os
import shutil

import torch

from harness import PROMPTS
from moe_infinity import MoE
from moe_infinity.checkpoint.tensors import read_headers

WEIGHTS = "model.safetensors"
IDS = torch.tensor([PROMPTS[0]])


def twin_of(folder, twin, names=("q_proj", "v_proj")):
    """These bfloat16 tensors are negated. Sizes, times and the fingerprint's samples stay."""
    path = shutil.copytree(folder, twin) / WEIGHTS
    before, times = path.read_bytes(), path.stat()
    data = bytearray(before)
    for name, tensor in read_headers([path]).items():
        if any(part in name for part in names):
            span = tensor.span
            torch.frombuffer(data, dtype=torch.uint8)[span.offset :][1 : span.size : 2] ^= 0x80
    for at in range(0, len(data), len(data) // 16):
        data[at : at + 4096] = before[at : at + 4096]
    assert data != before
    path.write_bytes(data)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    return twin


def copy_over(source, target):
    """As `cp -p` does: into the same inode, and with the source's times."""
    shutil.copy2(source / WEIGHTS, target / WEIGHTS)


def logits(folder, **config):
    with MoE(folder, config) as model:
        return model(IDS).logits


def stores_in(folder):
    """Equal as long as none is built again."""
    return {x.name: (x.stat().st_ino, x.stat().st_mtime_ns) for x in folder.glob("*.store")}
