"""GGUF files, written by llama.cpp's own converter, give the logits of their source."""

import json
import math
import random
import re
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoTokenizer
from transformers.initialization import no_init_weights
from transformers.models.minimax import modeling_minimax
from transformers.models.minimax_m2 import modeling_minimax_m2

from gguf_files import rewritten
from gguf_sources import FAMILIES, save_source
from harness import (
    GRANITE,
    PROMPTS,
    ROOT,
    Job,
    assert_close,
    engine_for,
    greedy,
    random_prompts,
    run,
    shrink_cache,
)
from moe_client import Client
from moe_infinity import MoE, MoEError
from moe_infinity.checkpoint.gguf.architectures import ARCHITECTURES
from moe_infinity.checkpoint.gguf.file import read_gguf
from moe_infinity.checkpoint.gguf.keys import HARMLESS
from moe_infinity.checkpoint.gguf.settings import adapt
from moe_infinity.checkpoint.gguf.tensor_names import names_of
from moe_infinity.checkpoint.gguf.translation import Translation
from moe_infinity.checkpoint.locate import locate
from moe_infinity.hf.load.skeleton import build_skeleton, gguf_model
from moe_infinity.hf.tokenizer import load_tokenizer
from moe_perf import llama_build
from moe_perf.workloads import prompt_texts
from serving import serve
from tiny import load_reference

IDS = torch.tensor(random_prompts(40))
QUANTISED = ["mixtral", "qwen3_next", "qwen3_5_moe_text", "deepseek_v3", "gpt_oss"]
QUANTISED += ["qwen4_exp_text", "glm_moe_dsa"]
WHOLE_PROGRAMS = ["qwen3_5_moe_text", "qwen4_exp_text", "deepseek_v32", "deepseek_v4", "glm5_next"]
WHOLE_PROGRAMS += ["glm_moe_dsa", "minimax_m2", "nemotron_h", "llama4_text", "kimi_linear"]
WHOLE_PROGRAMS += ["minimax_m3_vl", "mimo_v2_flash", "mistral4", "qwen3_vl_moe"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each family's folder, with its .gguf beside it."""
    root, jobs = tmp_path_factory.mktemp("gguf"), []

    def job(family, name, *flags):
        jobs.append([root / family, "--outfile", root / f"{name}.gguf", "--outtype", *flags])

    for family in FAMILIES:
        jobs.append(
            [save_source(root, family), "--outfile", root / f"{family}.gguf", "--outtype", "f32"]
        )
    generation = {"temperature": 0.6, "top_k": 20, "do_sample": True, "eos_token_id": 2}
    (root / "mixtral" / "generation_config.json").write_text(json.dumps(generation))
    for family in QUANTISED:
        job(family, f"{family}-Q8_0", "q8_0")
    job("qwen3_moe", "split", "f32", "--split-max-tensors", 20)
    job("qwen3_moe", "fused", "f32", "--fuse-qkv")
    llama_build.convert(*jobs)
    return root


@pytest.mark.parametrize("family", FAMILIES)
def test_architecture(files, family):
    reference = load_reference(files / family)
    with shrink_cache(MoE(files / f"{family}.gguf", {"dtype": "float32"}), 2) as model:
        assert_close(model(IDS).logits, reference(IDS).logits)
        assert greedy(model, PROMPTS[0], 4) == greedy(reference, PROMPTS[0], 4)
        if family in WHOLE_PROGRAMS:
            assert model._model.flat.runner.program.executor == "native"


def assert_runs_as(path, reference):
    with MoE(path) as model:
        assert_close(model(IDS).logits, reference(IDS).logits)
        assert greedy(model, IDS[0].tolist(), 4) == greedy(reference, IDS[0].tolist(), 4)


@pytest.mark.parametrize("family", ["mixtral", "granite", "granitemoe"])
def test_rope_freqs_divide_the_frequencies(files, tmp_path, family):
    reference, factors = load_reference(files / family), torch.linspace(1, 8, 32)
    reference.model.rotary_emb.inv_freq /= factors
    tensors = {"rope_freqs.weight": factors}
    assert_runs_as(rewritten(files / f"{family}.gguf", tmp_path, tensors=tensors), reference)


def test_minimax_m1_rotates_a_part_of_a_head_though_transformers_would_not(
    files, tmp_path, monkeypatch
):
    reference = load_reference(files / "minimax")
    reference.model.rotary_emb.inv_freq = reference.model.rotary_emb.inv_freq[::2]
    path = rewritten(files / "minimax.gguf", tmp_path, {"rope.dimension_count": 32})
    with MoE(path) as model:
        ours = model(IDS).logits
    monkeypatch.setattr(
        modeling_minimax, "apply_rotary_pos_emb", modeling_minimax_m2.apply_rotary_pos_emb
    )
    assert_close(ours, reference(IDS).logits)


NORMALISED = {"expert_weights_norm": True, "expert_gating_func": 1, "expert_weights_scale": 2.0}
TEMPERATURE = {"attention.temperature_scale": 0.5, "attention.temperature_length": 8}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("deepseek_v2", NORMALISED),
        ("deepseek_v2", TEMPERATURE),
        ("deepseek_v2", NORMALISED | TEMPERATURE),
        ("deepseek_v3", TEMPERATURE),
    ],
)
def test_deepseek2_as_mistral_large_has_it(files, tmp_path, family, keys):
    def normalise(_, __, routing):
        logits, weights, experts = routing
        return logits, 2 * weights / weights.sum(-1, keepdim=True), experts

    def scale_queries(_, __, queries):
        scales = [1 + 0.5 * math.log(1 + position // 8) for position in range(queries.shape[1])]
        return queries * torch.tensor(scales)[:, None]

    reference = load_reference(files / family, n_group=1, use_cache=False)
    reference.generation_config.use_cache = False
    for name, module in reference.named_modules():
        if name.endswith("mlp.gate") and keys.items() >= NORMALISED.items():
            module.register_forward_hook(normalise)
        if name.endswith(("q_proj", "q_b_proj")) and keys.items() >= TEMPERATURE.items():
            module.register_forward_hook(scale_queries)
    keys = keys | {"expert_group_count": 1}
    assert_runs_as(rewritten(files / f"{family}.gguf", tmp_path, keys), reference)


@pytest.mark.parametrize(
    ("family", "keys", "settings"),
    [
        (
            "qwen2",
            {"rope.scale_linear": 4.0, "use_parallel_residual": True},
            {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
        ),
        (
            "llama",
            {"expert_count": 0, "expert_used_count": 0, "attention.key_length": None}
            | {"tensor_data_layout": "Meta AI original pth", "rope.scaling.finetuned": False},
            {},
        ),
        (
            "qwen2_moe",
            {"expert_feed_forward_length": None, "expert_shared_feed_forward_length": None},
            {},
        ),
        (
            "granite",  # as Granite 4's dense models have it
            {"attention.scale": None, "attention.head_count_kv": [1] * 4, "ssm.state_size": 256},
            {"attention_multiplier": 64**-0.5},
        ),
    ],
)
def test_what_other_converters_write_or_leave_out(files, tmp_path, family, keys, settings):
    path = rewritten(files / f"{family}.gguf", tmp_path, keys)
    assert_runs_as(path, load_reference(files / family, **settings))


def normalises(file):
    """What an architecture does whose file does not say."""
    never = "qwen2moe deepseek2 glm4moe olmoe llama4 jamba phimoe zaya1 inkling2 inkling2_loop"
    return bool(file.get("expert_count")) and file.architecture not in never.split()


def other_value(file, key):
    value = file.get(key)
    if isinstance(value, list):
        return [
            not each if set(value) <= {0, 1} and "count" not in key else 3 * each for each in value
        ]
    if key == "expert_weights_norm":
        return not (value if value is not None else normalises(file))
    if isinstance(value, bool) or key == "attention.causal":
        return value is False
    if isinstance(value, str):
        return "linear"
    if key == "attention.sliding_window_pattern":
        return 3
    return 3 * value if value else 5.0 if re.search("scale|capping|factor|base", key) else 4


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_is_applied_harmless_or_refused_by_name(files, family):
    """A key that is applied changes the logits, or the tensors that the model asks for."""
    file = read_gguf([files / f"{family}.gguf"])
    known = re.findall(r'"%s\.([^"]+)"', (llama_build.tree() / "src/llama-arch.cpp").read_text())
    assert len(known) > 150

    def read(weights):
        return torch.cat([x.read().float() for x in weights.values()], dim=min(1, len(weights) - 1))

    def logits(changed):
        model = gguf_model(family, changed)
        if {key: x.shape for key, x in model.state_dict().items()} != shapes:
            return None
        translation, config = Translation(changed, model), model.config
        implied = {key: x for key in shapes if (x := translation._implied(key)) is not None}
        config.dtype, config._experts_implementation = torch.float32, "eager"
        with no_init_weights():
            model = type(model)(config).eval()
        model.load_state_dict(state | implied)
        adapt(changed, model)
        return model(IDS, use_cache=False).logits

    skeleton = build_skeleton(locate(files / f"{family}.gguf"), file, False)
    shapes = {key: x.shape for key, x in skeleton.model.state_dict().items()}
    state = {
        key: read(skeleton.origin(key).weights).reshape(shape) for key, shape in shapes.items()
    }
    harmless = {*HARMLESS, *ARCHITECTURES[file.architecture].harmless, "context_length"}
    if file.get("rope.scaling.type") == "none":
        harmless |= {"rope.scale_linear", "rope.scaling.factor", "rope.scaling.type"}
    usual, ignored, refusals = logits(file), set(), {}
    for key in {*known, "from_the_future"} - harmless:
        name = f"{file.architecture}.{key}"
        changed = replace(file, metadata=file.metadata | {name: other_value(file, key)})
        try:
            found = logits(changed)
        except MoEError as error:
            refusals[key] = str(error)
        except (StrictDataclassError, ValueError, RuntimeError, LookupError):
            with pytest.raises(MoEError):
                build_skeleton(locate(files / f"{family}.gguf"), changed, False)
        else:
            ignored |= {key} if found is not None and torch.equal(found, usual) else set()
    assert not ignored
    unnamed = [
        x for x in refusals.values() if not re.search(f" {file.architecture}\\.|rope_freqs", x)
    ]
    assert not unnamed  # it is named, or one at odds with it
    for key in ("from_the_future", "attention.causal", "attn_logit_softcapping"):
        assert f"{file.architecture}.{key} is" in refusals[key]


def test_the_tests_have_every_architecture(files):
    assert {read_gguf([files / f"{x}.gguf"]).architecture for x in FAMILIES} == set(ARCHITECTURES)
    page = (ROOT / "docs" / "models.md").read_text()
    assert set(re.findall(r"GGUF `(.*?)`", page)) | {"granite", "qwen35"} == set(ARCHITECTURES)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_is_used_or_refused_by_name(files, family):
    path = files / f"{family}.gguf"
    file, checkpoint = read_gguf([path]), locate(path)
    source = (llama_build.tree() / "src/llama-arch.cpp").read_text()
    stems = re.findall(r'\{ LLM_TENSOR_\w+, +"([^"]+)" +\}', source)
    assert len(stems) > 200
    names = {f"{stem.replace('%d', '1')}.{leaf}" for stem in stems for leaf in ("weight", "bias")}
    names = names - file.tensors.keys() | {"blk.9.attn_norm.weight"}
    model, architecture = gguf_model(family, file), ARCHITECTURES[file.architecture]
    forms = (form for key in model.state_dict() for form in names_of(key, architecture.names))
    names -= {name for form in forms for name in form}
    names -= {x for x in names if architecture.spare and re.search(architecture.spare, x)}
    if architecture.rope_factors:
        names.discard("rope_freqs.weight")
    names.add("rope_factors_other.weight")
    extra = dict.fromkeys(names, file.tensors["token_embd.weight"])
    translation = Translation(replace(file, tensors=file.tensors | extra), model)
    for parameter in model.state_dict():
        translation.weights(parameter)
    assert set(translation.unused()) == names
    for name in ("rope_factors_other.weight", "blk.9.attn_norm.weight"):
        tensors = file.tensors | {name: extra[name]}
        with pytest.raises(MoEError, match=f"nothing here uses {name[:3]}"):
            build_skeleton(checkpoint, replace(file, tensors=tensors), False)


@pytest.mark.parametrize("family", QUANTISED)
def test_quantised_rows_are_put_in_order_too(files, family):
    reference = load_reference(files / family)
    with MoE(files / f"{family}-Q8_0.gguf", {"dtype": "float32"}) as model:
        for name, ours in model._model.generator.module.named_parameters():
            if ".experts." not in name:
                assert_close(ours.clone(), reference.get_parameter(name), 0.01)
                reference.get_parameter(name).copy_(ours.clone())
        exact = reference(IDS).logits[0]  # but for its experts' rounding
        errors = (model(IDS).logits[0] - exact).norm(dim=1) / exact.norm(dim=1)
    assert 1e-4 < errors.median() < 0.1


@pytest.mark.parametrize("name", ["split-00002-of-00003.gguf", "fused.gguf"])
def test_other_forms_of_one_model(files, name):
    reference = load_reference(files / "qwen3_moe")
    with engine_for(files / name) as engine:
        assert Job(engine, *PROMPTS).answers() == [greedy(reference, prompt) for prompt in PROMPTS]


def test_the_file_has_the_tokenizer_the_template_and_the_defaults(files):
    path, chat = files / "mixtral.gguf", [{"role": "user", "content": "Grüße, 世界 123"}]
    reference = AutoTokenizer.from_pretrained(files / "mixtral")
    prompt = reference.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert load_tokenizer(locate(path)).decode(prompt) == reference.decode(prompt)
    with MoE(path) as model:
        defaults = model._model.generator.module.generation_config
    assert (defaults.temperature, defaults.top_k, defaults.eos_token_id) == (0.6, 20, [2])
    with serve("mixtral", "--model", path) as served, Client(served.url, "mixtral") as client:
        answer = client.generate(chat, max_tokens=6, temperature=0, ignore_eos=True)
    assert answer.token_ids == greedy(load_reference(files / "mixtral"), prompt, 6)


def test_granite_s_file_gives_granite_s_token_ids(tmp_path):
    llama_build.convert([locate(GRANITE).folder, "--vocab-only", "--outfile", tmp_path / "a.gguf"])
    ours, reference = load_tokenizer(locate(tmp_path)), AutoTokenizer.from_pretrained(GRANITE)
    for text in [*prompt_texts(), "{1,   24}\n\n\t Grüße 世界 🙂 12345<|end_of_text|>don't"]:
        assert ours.encode(text) == reference.encode(text)


def test_two_ranks_and_the_dry_run_read_it_too(files, tmp_path):
    path = files / "mixtral-Q8_0.gguf"
    assert "read in place" in run("moe-convert", "--model", path, "--dry-run").stdout
    with MoE(path, {"dtype": "float32"}) as alone:
        expected = greedy(alone, PROMPTS[0], 6)
    flags = "--model", path, "--dtype", "float32", "--tensor-parallel-size", 2
    with serve(path.stem, *flags) as served, Client(served.url) as client:
        answer = client.generate(PROMPTS[0], max_tokens=6, temperature=0, ignore_eos=True)
    assert answer.token_ids == expected


def test_a_missing_swapped_or_cut_part_is_named(files, tmp_path):
    parts = [shutil.copy(part, tmp_path) for part in sorted(files.glob("split-*"))]
    with open(parts[2], "r+b") as last:
        last.truncate(last.seek(0, 2) - 100)
    with pytest.raises(MoEError, match=r"00003-of-00003\.gguf is truncated"):
        MoE(parts[0])
    shutil.copy(parts[1], parts[2])
    with pytest.raises(MoEError, match=r"00003-of-00003\.gguf should be part 3 of 3"):
        MoE(parts[0])
    (tmp_path / "split-00002-of-00003.gguf").unlink()
    with pytest.raises(MoEError, match=r"00002-of-00003\.gguf is missing"):
        MoE(tmp_path)


def test_a_damaged_header_is_read_or_refused(files, tmp_path):
    whole, path, draw = (files / "qwen2.gguf").read_bytes(), tmp_path / "a.gguf", random.Random(0)
    header = min(x.span.offset for x in read_gguf([files / "qwen2.gguf"]).tensors.values())
    outcomes = set()
    for _ in range(300):
        damaged = bytearray(whole[: draw.choice([len(whole), draw.randrange(header)])] or b"G")
        at = draw.randrange(min(header, len(damaged)))
        damaged[at : at + 4] = draw.choice([b"\xff" * 4, bytes(4), draw.randbytes(4)])
        path.write_bytes(damaged)
        try:
            outcomes.add(bool(read_gguf([path]).tensors))
        except MoEError as error:
            outcomes.add("named" if "a.gguf" in str(error) else error)
    assert outcomes == {True, "named"}


def test_an_unknown_architecture_or_tensor_is_refused_by_name(files, tmp_path):
    whole = (files / "llama.gguf").read_bytes()
    changes = {
        "architecture 'llamb'": (b"llama", b"llamb"),
        "are rotated": (b"general.file_type", b"prism.hadamard.id"),
        "has blk.0.attn_k.weight twice": (b"blk.0.attn_v.weight", b"blk.0.attn_k.weight"),
        "uses outpux": (b"\0output.w", b"\0outpux.w"),
    }
    for cause, change in changes.items():
        (tmp_path / "a.gguf").write_bytes(whole.replace(*change))
        with pytest.raises(MoEError, match=cause):
            MoE(tmp_path / "a.gguf")
