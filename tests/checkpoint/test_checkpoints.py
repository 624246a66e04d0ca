"""The forms that checkpoints come in, and the ways in which they are broken."""

import hashlib
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import PROMPTS, greedy
from moe_infinity import MoE, MoEError
from tiny import load_reference, save_tiny

EXPERT = "model.layers.1.block_sparse_moe.experts.3.w3.weight"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / 'mon "modèle" {1}')


def take_weights(folder):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return weights


def edit_config(folder, **values):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))


def shard(folder, save, entry):
    weights, (stem, suffix) = take_weights(folder), entry.split(".")
    files = {name: f"{stem}-{at % 3}.{suffix}" for at, name in enumerate(weights)}
    for file in set(files.values()):
        save({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / f"{entry}.index.json").write_text(json.dumps({"weight_map": files}))


def state_dict_file(folder):
    weights = take_weights(folder)
    weights[EXPERT] = weights[EXPERT].T.contiguous().T  # saved column by column
    norm = weights["model.norm.weight"]
    weights["model.norm.weight"] = torch.stack([norm * 9, norm], dim=1)[:, 1]  # a view
    torch.save(weights, folder / "weights.pt")
    return folder / "weights.pt"


def saved_by_notepad(folder):
    for name, encoding in (("config.json", "utf-16"), ("generation_config.json", "utf-8-sig")):
        (folder / name).write_text((folder / name).read_text(), encoding=encoding, newline="\r\n")


FORMS = {
    "safetensors shards": lambda folder: shard(folder, save_file, "model.safetensors"),
    "bin shards": lambda folder: shard(folder, torch.save, "pytorch_model.bin"),
    "one bin": lambda folder: torch.save(take_weights(folder), folder / "pytorch_model.bin"),
    "state-dict file": state_dict_file,
    "safetensors file": lambda folder: folder / "model.safetensors",
    "configs from Windows": saved_by_notepad,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tokens_and_is_not_written_to(folder, reference, form):
    def contents():
        return {f.name: hashlib.sha256(f.read_bytes()).digest() for f in folder.iterdir()}

    path, before = FORMS[form](folder) or folder, contents()
    with MoE(path) as model:
        assert greedy(model, PROMPTS[0]) == greedy(reference, PROMPTS[0])
    assert contents() == before


def without(name):
    def damage(folder):
        weights = take_weights(folder)
        del weights[name]
        save_file(weights, folder / "model.safetensors")

    return damage


def lose_a_shard(folder):
    shard(folder, save_file, "model.safetensors")
    (folder / "model-1.safetensors").unlink()


def only(name, content):
    def damage(folder):
        take_weights(folder)
        (folder / name).write_bytes(content)

    return damage


def pickled_object(folder):
    torch.save(take_weights(folder) | {"hook": os.getcwd}, folder / "pytorch_model.bin")


DAMAGE = {
    "does not exist": shutil.rmtree,
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "cannot use .*config.json": lambda folder: (folder / "config.json").write_text("{"),
    "holds no weights": take_weights,
    "model.safetensors is truncated": lambda folder: os.truncate(
        folder / "model.safetensors", 99999
    ),
    "not a safetensors file": only("model.safetensors", b"<html>"),
    "Git LFS pointer.*git lfs pull": only(
        "model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"
    ),
    "as GGUF: its header is truncated": only("model-Q4_K_M.gguf", b"GGUF"),
    "outside its folder": only("model.safetensors.index.json", b'{"weight_map": {"a": "../x"}}'),
    "model-1.safetensors is missing": lose_a_shard,
    f"lacks the tensor {EXPERT}": without(EXPERT),
    "lacks the tensor for model.norm.weight": without("model.norm.weight"),
    "lacks the tensor for .*0.self_attn.q_proj": without("model.layers.0.self_attn.q_proj.weight"),
    "does not match its config.json": lambda folder: edit_config(folder, intermediate_size=54),
    "'hqq' is not supported": lambda f: edit_config(f, quantization_config={"quant_method": "hqq"}),
    "could run code": pickled_object,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_broken_checkpoint_is_named(folder, cause):
    DAMAGE[cause](folder)
    with pytest.raises(MoEError, match=cause):
        MoE(folder)


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    folder, proof = save_tiny(tmp_path / "custom", "llama"), tmp_path / "ran"
    expected = greedy(load_reference(folder), PROMPTS[0])
    (folder / "own.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(proof)!r}).touch()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_config(folder, model_type="own", auto_map=classes)
    with pytest.raises(MoEError, match="trust_remote_code"):
        MoE(folder)
    assert not proof.exists()
    with MoE(folder, {"trust_remote_code": True}) as model:
        assert greedy(model, PROMPTS[0]) == expected
    assert proof.exists()
