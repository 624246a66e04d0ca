"""Write a checkpoint that is larger than memory: `python -m moe_perf.synthetic FOLDER [ROUTES]`.

With a recording, its weights replay that routing. Without one, it is 28.6 GB in Qwen1.5-MoE-A2.7B's
shape, whose routing is noise: it shows load time, memory and disk use, but no real hit rate.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, Qwen2MoeConfig, Qwen2MoeForCausalLM

from moe_perf.replayed import read_routes, write_replayed
from moe_perf.workloads import DEFAULT_MODEL


def main(folder: Path, routes: Path | None = None) -> None:
    if folder.exists():
        sys.exit(f"error: {folder} exists; name a new folder")
    if routes is not None:
        write_replayed(folder, read_routes(routes))
        return
    config = Qwen2MoeConfig(dtype="bfloat16")  # its defaults are that model's
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in Qwen2MoeForCausalLM(config).named_parameters()}
    # Drawing 14 billion numbers takes far longer than writing them, so tensors are cut from a pool.
    torch.manual_seed(0)
    pool = (
        torch.randn(max(shape.numel() for shape in shapes.values()) + 2**24).mul_(0.02).bfloat16()
    )
    shards: dict[str, list[str]] = defaultdict(list)
    for name in shapes:
        shards[f"model-{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors"].append(
            name
        )
    folder.mkdir(parents=True)
    for shard, names in shards.items():
        tensors = {}
        for name in names:
            start, shape = int(torch.randint(2**24, ())), shapes[name]
            values = pool[start : start + shape.numel()].view(shape)
            tensors[name] = torch.ones_like(values) if "norm" in name else values.clone()
        save_file(tensors, folder / shard, {"format": "pt"})
    index = {"weight_map": {name: shard for shard, names in shards.items() for name in names}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
