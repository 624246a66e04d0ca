"""The native recurrent mixers equal transformers', also at widths of whole vectors."""

import pytest
import torch

from harness import Job, assert_close, engine_for, random_prompts
from tiny import load_reference, save_tiny


@pytest.mark.parametrize(
    ("family", "mixer", "sizes"),
    [
        (
            "qwen3_next",
            "Qwen3NextGatedDeltaNet",
            {"linear_key_head_dim": 32, "linear_value_head_dim": 80, "linear_num_value_heads": 4},
        ),
        ("nemotron_h", "NemotronHMamba2Mixer", {"mamba_head_dim": 10, "ssm_state_size": 36}),
    ],
)
def test_a_scan_and_its_snapshots(tmp_path, family, mixer, sizes):
    reference = load_reference(save_tiny(tmp_path, family, **sizes))
    first, rest, other = random_prompts(120, 9, 5)
    with engine_for(tmp_path) as engine:
        assert list(engine.stats()["blocks"][mixer]) == ["native"]
        for prompts in ([first, other], [first[:110] + rest]):
            for each in Job(engine, *prompts, max_tokens=3, request={"keep_logits": True}).wait():
                expected = reference(torch.tensor([each.tokens[:-1]])).logits[0, -1]
                assert_close(each.last_logits, expected)
        assert engine.stats()["prefix_cache_tokens"] == 96
