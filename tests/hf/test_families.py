"""Every family, against transformers in float32. docs/models.md lists what this finds."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.nllb_moe.modeling_nllb_moe import NllbMoeExperts

import moe_infinity
from harness import (
    PROMPTS,
    ROOT,
    Job,
    assert_close,
    assert_idle,
    engine_for,
    greedy,
    random_prompts,
    shrink_cache,
)
from moe_converter.dry_run import Candidate
from moe_infinity import MoE, MoEError
from moe_infinity.config import Config
from moe_infinity.engine.engine import Engine
from moe_infinity.hf.fallback.padding import pad
from moe_infinity.hf.generate.paged_cache import PagedCache, unpaged
from moe_infinity.hf.load.hollow import HollowWeight
from moe_infinity.kernels.native import NativeKernels
from moe_infinity.loading import plan
from moe_infinity.loading.rehearsal import rehearse
from moe_infinity.memory.footprint import Footprint
from tiny import VARIANTS, WRAPPERS, load_reference, save_tiny


def documented():
    """docs/models.md's table: family -> its formats, and what runs natively."""
    rows = re.findall(
        r"^\| (`[^|]*`) \| ([^|]*) \| ([^|]*) \| [^|]* \|$", MODELS_PAGE, re.MULTILINE
    )[1:]
    return {family: rest for cell, *rest in rows for family in re.findall(r"`([\w-]+)`", cell)}


def how_served(family):
    formats, native = documented().get(family, ("safetensors", ""))
    return (
        "refused"
        if "safetensors" not in formats
        else "padded"
        if "padded" in native
        else "continuous"
    )


def assert_native_as_documented(family, folder, blocks):
    others, said = not_native(blocks), documented().get(family, ("", "everything"))[1]
    assert not_native(rehearsed(folder)).keys() - {"the whole model"} == others.keys()
    if "padded" not in said:
        named = ", ".join(name for name in others if "Norm" not in name) or "norms"
        assert said.rpartition("layer, ")[2] == (f"all but {named}" if others else "everything")


def on_experts_interface():
    def uses_it(family):
        folder = Path(transformers.models.__file__).parent / model_type_to_module_name(family)
        return any("@use_experts_impl" in f.read_text() for f in folder.glob("modeling_*.py"))

    return [family for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if uses_it(family)]


MODELS_PAGE = (ROOT / "docs" / "models.md").read_text()
OUTSIDE = ["switch_transformers", "nllb-moe", "dbrx", "llama4_text", "mistral4", *WRAPPERS]
DENSE = ["llama", "qwen2", "qwen3", "bloom", "gpt2", "gptj", "opt", "t5"]
FAMILIES = [*on_experts_interface(), *OUTSIDE, *DENSE]
NORM_IN_EXPERTS = "ergo", "muse_spark"
(LONG,) = random_prompts(90, seed=1)


def plain_nllb_experts(self, hidden_states, _mask, probabilities):
    """Every expert on every token, weighted by the router. The reference code runs only 0 and 1."""
    outputs = [self[f"expert_{e}"](hidden_states) for e in range(self.num_experts)]
    mixed = torch.einsum("eth,te->th", torch.stack(outputs), probabilities)
    return mixed * (1 - self.moe_token_dropout)


def logits_of(model, prompt, encoder_decoder):
    answer = {"decoder_input_ids": torch.tensor([PROMPTS[2]])} if encoder_decoder else {}
    return model(torch.tensor([prompt]), **answer).logits


def not_native(blocks):
    return {name: backends for name, backends in blocks.items() if set(backends) != {"native"}}


def rehearsed(folder):
    """What the dry run expects, without reading a weight."""
    found = Candidate.of(str(folder), Config())
    return rehearse(found.skeleton, found.plan)[0]


def test_the_docs_list_exactly_these_families():
    assert sorted(documented()) == sorted(FAMILIES)


def test_an_encoder_s_norms_are_counted(tmp_path):
    folder = save_tiny(tmp_path, "t5")
    kinds = [type(module).__name__ for module in load_reference(folder).modules()]
    with MoE(folder) as model:
        assert model.stats()["blocks"]["T5LayerNorm"] == {"stock": kinds.count("T5LayerNorm")}


def last_logits(engine, *prompts):
    """Those of each prompt's second new token, which has come through a decode step."""
    completions = Job(engine, *prompts, max_tokens=2, request={"keep_logits": True}).wait()
    return [(each.tokens[:-1].tolist(), each.last_logits) for each in completions]


def assert_chunks_and_prefixes_change_nothing(engine, reference):
    first, second = LONG[:70], LONG[:66] + LONG[70:]  # as when a template drops the reasoning
    for prompts in ([first, PROMPTS[2]], [second]):
        reused = engine.stats()["prefix_cache_tokens"]
        for tokens, logits in last_logits(engine, *prompts):
            assert_close(logits, reference(torch.tensor([tokens])).logits[0, -1])
    assert engine.stats()["prefix_cache_tokens"] - reused >= 48


def assert_transformers_can_go_on(model, reference):
    cache = model(torch.tensor([PROMPTS[0][:-1]]), use_cache=True).cache
    assert isinstance(cache, PagedCache)
    ours = greedy(reference, PROMPTS[0], 3, cache=unpaged(cache))
    assert ours == greedy(reference, PROMPTS[0], 3)


@pytest.mark.parametrize("family", [*FAMILIES, *VARIANTS])
def test_family_matches_transformers(family, tmp_path, monkeypatch):
    monkeypatch.setattr(NllbMoeExperts, "forward", plain_nllb_experts)
    monkeypatch.setattr(Footprint, "chunks", lambda *_: [23])
    folder, how = save_tiny(tmp_path, family), how_served(family)
    if how == "refused":
        with pytest.raises(MoEError, match=r"not supported: .* cannot be read in place"):
            MoE(folder)
        return
    reference = load_reference(folder)
    two_stacks = reference.config.is_encoder_decoder
    logits, tokens = (
        logits_of(reference, PROMPTS[0], two_stacks),
        [greedy(reference, p) for p in PROMPTS],
    )
    batch = {"max_new_tokens": 4, "do_sample": False, **pad(PROMPTS, reference)}

    with MoE(folder) as model:
        for _ in ("resident", "one slot"):
            assert_close(logits_of(model, PROMPTS[0], two_stacks), logits)
            assert greedy(model, PROMPTS[0]) == tokens[0]
            shrink_cache(model)
        together = model.generate(**batch, eos_token_id=None)[:, -4:].tolist()
        if how == "continuous":
            assert together == [each[:4] for each in tokens]
            assert_transformers_can_go_on(model, reference)
            assert_decoding_does_no_needless_work(model)
        else:
            assert together == reference.generate(**batch, eos_token_id=None)[:, -4:].tolist()
        assert (model.stats()["misses"] > 0) == (family not in DENSE)
        assert ("torch" in str(model.stats()["blocks"])) == (family in NORM_IN_EXPERTS)
        assert_native_as_documented(family, folder, model.stats()["blocks"])
        assert_idle(model)

        with contextlib.closing(Engine(shrink_cache(model)._model)) as engine:
            assert engine.batching.split()[0] == how
            assert Job(engine, *PROMPTS).answers() == tokens
            if how == "continuous":
                assert_chunks_and_prefixes_change_nothing(engine, reference)


@pytest.mark.parametrize("family", [f for f in FAMILIES if how_served(f) != "refused"])
def test_family_in_bfloat16_from_a_packed_store(family, tmp_path, monkeypatch):
    """No position is much further from float32 than transformers' own bfloat16 gets."""
    monkeypatch.setattr(NllbMoeExperts, "forward", plain_nllb_experts)
    calm = {"choosing": False, "gain": 0.3}  # larger weights amplify rounding without bound
    folder = save_tiny(tmp_path / "model", family, torch.bfloat16, wide=True, **calm)
    reference, ids = load_reference(folder), torch.tensor([LONG[:32]])
    two_stacks = reference.config.is_encoder_decoder
    with MoE(folder, {"offload_path": tmp_path / "store"}) as model:
        assert any(unit.stored_size < unit.size for unit in model._model.plan.inventory.units)
        ours = [logits_of(model, LONG[:32], two_stacks)]
        if not two_stacks:
            cache = model(ids[:, :20], use_cache=True).cache
            ours.append(
                torch.cat([model(x, cache=cache).logits for x in ids[:, 20:].split(1, 1)], 1)
            )
    exact = logits_of(reference, LONG[:32], two_stacks)[0]
    narrow = logits_of(load_reference(folder, torch.bfloat16), LONG[:32], two_stacks)

    def errors(logits):
        last = exact[-logits.shape[1] :]
        return (logits[0] - last).norm(dim=1) / last.norm(dim=1)

    for logits in ours:
        assert errors(logits).max() < 1.5 * errors(narrow).max() < 0.3


class Watch(TorchDispatchMode):
    """Notes the most rows that a matrix product has, and each weight that is decoded whole."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.rows, self.decoded = 0, []
        linear, copy = NativeKernels.linear, HollowWeight._copy

        def counted(kernels, x, *rest):
            self.rows = max(self.rows, x[..., 0].numel())
            return linear(kernels, x, *rest)

        monkeypatch.setattr(NativeKernels, "linear", counted)
        monkeypatch.setattr(HollowWeight, "_copy", lambda x: self.decoded.append(x) or copy(x))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.linear.default):
            self.rows = max(self.rows, args[0][..., 0].numel())
        return func(*args, **kwargs or {})


def assert_decoding_does_no_needless_work(model):
    cache = model(torch.tensor([LONG[:-1]]), use_cache=True).cache
    with pytest.MonkeyPatch.context() as patches, Watch(patches) as watch:
        model(torch.tensor([LONG[-1:]]), cache=cache)
    assert not watch.decoded
    assert watch.rows <= 8  # one token's heads, streams or experts; an indexer's choice is more


@pytest.mark.parametrize(
    "family", [*DENSE, "qwen2_moe", "deepseek_v3", "deepseek_v4", "qwen4_exp_text"]
)
def test_dense_weights_that_do_not_fit_are_streamed(family, tmp_path, monkeypatch):
    reference = load_reference(save_tiny(tmp_path, family))
    two_stacks = reference.config.is_encoder_decoder
    monkeypatch.setattr(plan, "_MOST_DENSE_SHARE", 0)
    with engine_for(tmp_path, slots=2) as engine:
        assert any(isinstance(layer, plan.DenseLayer) for layer in engine.model.plan.paged)
        assert Job(engine, *PROMPTS).answers() == [greedy(reference, prompt) for prompt in PROMPTS]
    with shrink_cache(MoE(tmp_path), 6) as model:
        assert_close(*(logits_of(each, PROMPTS[0], two_stacks) for each in (model, reference)))
        assert model.stats()["prefetches"] > 0


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_may_be_saved_stacked(family, tmp_path):
    save_tiny(tmp_path, family, save={"save_original_format": False})
    with MoE(tmp_path) as model:
        assert greedy(model, PROMPTS[0]) == greedy(load_reference(tmp_path), PROMPTS[0])


def test_longrope_rows_do_not_disturb_each_other(tmp_path):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 16,
        "short_factor": [1.0] * 11,
        "long_factor": [4.0] * 11,
        "short_mscale": 1.0,
        "long_mscale": 1.3,
    }
    reference = load_reference(save_tiny(tmp_path, "phimoe", rope_parameters=rope))
    with engine_for(tmp_path) as engine:
        assert Job(engine, *PROMPTS[:2]).answers() == [greedy(reference, p) for p in PROMPTS[:2]]


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
)
def test_real_dense_model(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(
        "translate English to German: The house is"
    )
    expected = greedy(load_reference(name), prompt)
    with moe_infinity.LLM(name, {"dtype": "float32"}) as model:
        assert greedy(model, prompt) == expected
    with engine_for(name, dtype="float32") as engine:
        assert Job(engine, prompt, prompt[2:]).answers()[0] == expected
