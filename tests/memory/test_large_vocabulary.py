"""Choosing tokens from a large vocabulary stays inside `memory_limit`, or is refused."""

import json

import pytest

from harness import run
from moe_infinity.memory.units import MIB
from tiny import save_tiny

LIMIT = 620 * MIB
SAMPLED = {"do_sample": True, "top_k": 0}
OPTIONS = {
    "top_p": SAMPLED | {"top_p": 0.9},
    "typical_p": SAMPLED | {"typical_p": 0.9, "temperature": 0.7},
    "cutoffs": SAMPLED | {"eta_cutoff": 1e-4, "epsilon_cutoff": 1e-4, "min_p": 0.1, "top_h": 0.4},
    "penalties": {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2, "bad_words_ids": [[5, 6]]},
    "guidance": {"guidance_scale": 2.0},
    "beams": {"num_beams": 2, "renormalize_logits": True},
    "sequences": SAMPLED | {"num_return_sequences": 2, "top_k": 50},
    "scores": {
        "output_scores": True,
        "output_logits": True,
        "return_dict_in_generate": True,
        "repetition_penalty": 1.2,
        "max_new_tokens": 12,
    },
    "transformers' own pass": SAMPLED | {"top_p": 0.9, "cache_implementation": "static"},
}
PROGRAM = """
import json, pathlib, sys, torch
from moe_infinity import MoE, MoEError, SamplingParams
from moe_perf.peak import peak_bytes

def report(name, rows):
    print(json.dumps([name, rows, peak_bytes()]))
    pathlib.Path("/proc/self/clear_refs").write_text("5")

model = MoE(sys.argv[1], memory_limit=int(sys.argv[2]))
for name, options in json.loads(sys.argv[3]).items():
    for rows in (40, 28, 20, 14, 10, 7, 5, 3, 2, 1):  # the most that are not refused
        try:
            model.generate(torch.full((rows, 4), 5), **{"max_new_tokens": 2} | options)
            break
        except MoEError as error:
            assert "would do" in str(error)
    report(name, rows)
params = SamplingParams(
    max_tokens=2, top_p=0.9, top_k=200000, min_p=1e-9, frequency_penalty=1, logprobs=20,
    prompt_logprobs=20, repetition_penalty=1.2, logit_bias={5: 1},
)
report("engine", len(model.generate([{"prompt_token_ids": [5] * 4}] * 40, params, use_tqdm=False)))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = save_tiny(
        tmp_path_factory.mktemp("wordy"), "mixtral", vocab_size=250_000, hidden_size=8
    )
    lines = run("python", "-c", PROGRAM, folder, LIMIT, json.dumps(OPTIONS)).stdout.splitlines()
    return {name: rest for name, *rest in map(json.loads, lines)}


@pytest.mark.parametrize("name", [*OPTIONS, "engine"])
def test_the_largest_batch_that_is_taken_fits(results, name):
    rows, peak = results[name]
    assert rows > 1
    assert peak <= LIMIT
