"""Kimi-K2 names its own code, and runs without it."""

import base64
import json

import tiktoken
from tiktoken._educational import bpe_train

from harness import PROMPTS, Job, engine_for, greedy
from moe_infinity.checkpoint.gguf.splits import SPLITS
from moe_infinity.checkpoint.locate import locate
from moe_infinity.hf.tokenizer import load_tokenizer
from moe_perf.workloads import prompt_texts
from tiny import load_reference, save_tiny

TEXTS = [*prompt_texts()[:6], "你好，世界 HelloWorld DON'T 12345\n\n\t Grüße🙂  [EOS]"]  # noqa: RUF001


def test_it_is_deepseek_v3_with_tiktoken_s_ids(tmp_path):
    reference = load_reference(save_tiny(tmp_path, "deepseek_v3", vocab_size=400))
    ranks, (split,) = bpe_train(" ".join(TEXTS), 398, r"\s*\S+", visualise=None), SPLITS["kimi-k2"]
    specials = {"[BOS]": 398, "[EOS]": 399}
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (tmp_path / "tokenizer.json").unlink(missing_ok=True)
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {at: {"content": text, "special": True} for text, at in specials.items()}
    tokenizer = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    tokenizer["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    config = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "kimi_k2"}
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    (tmp_path / "config.json").write_text(json.dumps(config))

    ours = load_tokenizer(locate(tmp_path))
    theirs = tiktoken.Encoding("k", pat_str=split, mergeable_ranks=ranks, special_tokens=specials)
    for text in [*TEXTS, *prompt_texts()]:
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text
    with engine_for(tmp_path) as engine:
        assert Job(engine, PROMPTS[0]).answers() == [greedy(reference, PROMPTS[0])]
