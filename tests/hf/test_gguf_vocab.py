"""A GGUF file's vocabulary gives llama.cpp's ids, BOS and end tokens."""

import ast
import random
import re
import unicodedata
from dataclasses import replace

import pytest
from tokenizers import Regex, pre_tokenizers

from gguf_files import rewritten, vocabulary_file
from moe_infinity import MoEError
from moe_infinity.checkpoint.gguf.file import Gguf, read_gguf
from moe_infinity.checkpoint.gguf.generation import generation_config_of
from moe_infinity.checkpoint.gguf.splits import SPLITS
from moe_infinity.checkpoint.locate import locate
from moe_infinity.config import Config
from moe_infinity.hf.tokenizer import load_tokenizer
from moe_infinity.text.tokenizer import Tokenizer
from moe_perf import llama_build

SEPARATOR = "\n__ggml_vocab_test__\n"
SAMPLED = "llama-spm phi-3 gemma-4 gpt-2 llama-bpe qwen2 qwen35 refact starcoder"
SAMPLED += " command-r deepseek-coder deepseek-llm falcon mpt"


@pytest.mark.parametrize("name", SAMPLED.split())
def test_llama_cpp_s_samples(name):
    path = vocabulary_file(name)
    tokenizer = load_tokenizer(locate(path))
    samples = path.with_suffix(".gguf.inp").read_bytes().decode()
    texts = samples.removesuffix(SEPARATOR).split(SEPARATOR)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        expected = [int(token) for token in line.split()]
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            # Qwen's own tokenizer composes characters, and llama.cpp does not.
            text = unicodedata.normalize("NFC", tokenizer.decode(expected))
            assert tokenizer.decode(tokenizer.encode(tokenizer.decode(expected))) == text
        else:
            assert tokenizer.encode(text, add_special_tokens=False) == expected
            assert tokenizer.decode(expected) == text


@pytest.mark.parametrize("name", ["bert-bge", "nomic-bert-moe"])
def test_another_kind_is_refused_by_name(name):
    with pytest.raises(MoEError, match=r"'(bert|t5)', is not supported"):
        load_tokenizer(locate(vocabulary_file(name)))


def test_the_tests_have_every_sample():
    found = (llama_build.tree() / "models").glob("ggml-vocab-*.gguf.out")
    names = {path.name.removeprefix("ggml-vocab-").partition(".gguf")[0] for path in found}
    assert names - {"bert-bge"} == set(SAMPLED.split())


def llama_cpp_s_splits(name):
    """The expressions in its source."""
    source = (llama_build.tree() / "src/llama-vocab.cpp").read_text()
    source = re.sub(r"(?m)^ *//.*", "", source)
    (kind,) = re.findall(rf'(?s)tokenizer_pre == "{name}".*?pre_type = (\w+);', source)[:1]
    label = "default:\n" if name == "default" else f"case {kind}:"
    listed = source.partition("struct llm_tokenizer_bpe :")[2].partition(label)[2]
    return map(ast.literal_eval, re.findall(r'(?m)^ *(".*"),', listed.partition("break;")[0]))


def words(text, splits):
    steps = [pre_tokenizers.Split(Regex(split), "isolated") for split in splits]
    return [word for word, _ in pre_tokenizers.Sequence(steps).pre_tokenize_str(text)]


@pytest.mark.parametrize("name", sorted(SPLITS.keys() - {"kimi-k2", "afmoe"}))
def test_text_is_cut_as_in_llama_cpp(name):
    """Capitals are ASCII's: llama.cpp's expressions know no others, where the publishers' do."""
    pieces = [*"aZ1 \n\r\t/.'$`\u0301中あก한\u3002", "'s", "'LL", "123", "  ", "word", "Word", "٣"]
    text = "".join(random.Random(0).choices(pieces, k=3000))
    assert words(text, SPLITS[name]) == words(text, llama_cpp_s_splits(name))


def test_afmoe_counts_digits_from_the_right():
    assert words("a1234567 b", SPLITS["afmoe"]) == ["a", "1", "234", "567", " b"]


def spm(folder, **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return load_tokenizer(locate(rewritten(vocabulary_file("llama-spm"), folder, keys)))


def test_sentencepiece_s_space_prefix_and_default_ids(tmp_path):
    old = spm(tmp_path, bos_token_id=None, add_bos_token=None, padding_token_id=(1 << 32) - 1)
    assert old.convert_ids_to_tokens(old.encode("a</s>a")) == ["<s>", "▁a", "</s>", "▁a"]
    bare = spm(tmp_path, add_space_prefix=False, add_bos_token=False)
    assert bare.convert_ids_to_tokens(bare.encode("a</s> a")) == ["a", "</s>", "▁a"]
    assert bare.decode(bare.encode(" a")) == " a"


@pytest.mark.parametrize(
    ("adds", "lead"),
    [(True, ""), (True, "{{ bos_token }}"), (True, "{{ bos_token if false }}"), (False, "")],
)
def test_a_chat_has_one_bos(tmp_path, adds, lead):
    template, chat = lead + "{{ messages[0].content }}", [{"role": "user", "content": "<s>Hi"}]
    keys = {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": adds}
    checkpoint = locate(rewritten(vocabulary_file("llama-spm"), tmp_path, keys))
    (tmp_path / "own.jinja").write_text(template)
    for config in (Config(), Config.parse(chat_template=tmp_path / "own.jinja")):
        tokenizer = Tokenizer.load(checkpoint, config)
        text = tokenizer.wrapped.apply_chat_template(tokenizer.guard(chat), tokenize=False)
        tokens = tokenizer.encode_chat(text, 99)
        assert tokens[:1].count(1) == tokens.count(1) == adds


def test_transformers_own_chat_has_bos_too_and_tools_have_their_template(tmp_path):
    keys = {"tokenizer.chat_template": "  {% if 1 %}a{% endif %}"}
    keys["tokenizer.chat_template.tool_use"] = "{{ bos_token }}b"
    reference = load_tokenizer(locate(rewritten(vocabulary_file("llama-spm"), tmp_path, keys)))
    chat = [{"role": "user", "content": ""}]
    assert reference.apply_chat_template(chat, tokenize=False) == "<s>a"
    assert reference.apply_chat_template(chat, tools=[{}], tokenize=False) == "<s>b"


@pytest.mark.parametrize(
    ("name", "eos", "ends"),
    [
        ("gemma-4", 106, [106, 1, 50]),
        ("phi-3", 32000, [32000, 2, 32007]),
        ("refact", 0, [0, 4, 18]),
    ],
)
def test_end_tokens_are_llama_cpp_s(name, eos, ends):
    file = read_gguf([vocabulary_file(name)])
    file = replace(file, metadata=file.metadata | {"tokenizer.ggml.eos_token_id": eos})
    assert generation_config_of(file).eos_token_id == ends


def ends_among(texts):
    ends = generation_config_of(Gguf({"tokenizer.ggml.tokens": texts}, {})).eos_token_id
    return [texts[token] for token in ends or ()]


def test_every_text_that_ends_generation_in_llama_cpp_does_here():
    source = (llama_build.tree() / "src/llama-vocab.cpp").read_text()
    section = source.partition("special_eog_ids.clear()")[2].partition("insert(t.second)")[0]
    texts = re.findall(r'^ *\|\| t\.first == "(.*?)"', section, re.MULTILINE)
    assert len(texts) > 20
    for text in texts:
        assert ends_among(["a", text]) == [text]
    assert ends_among(["<|return|>", "<|end|>", "<|call|>"]) == ["<|return|>", "<|call|>"]


def test_a_temperature_of_zero_is_greedy():
    file = Gguf({"general.sampling.temp": 0.0, "general.sampling.top_k": 40}, {})
    defaults = generation_config_of(file)
    assert (defaults.temperature, bool(defaults.do_sample)) == (0, False)
