"""A tiny model of a real family, under its real template, whose weights make it follow a script.

One attention head finds which cues the prompt holds. The latest of them in its task gives the first
token of an answer, and each token of an answer gives the next. No other layer adds anything.
"""

import itertools
import re

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from chats import format_of, source_of, tokenizer_for
from moe_infinity.text.syntax.writing import write_calls
from tiny import auto_class, tiny_config

_SLOW_ROTATION = {"rope_type": "default", "rope_theta": 1e12}
# Each template's family, and its settings.
FAMILIES = {
    "Qwen3.5-4B": ("qwen3_5_moe_text", {"layer_types": ["linear_attention", "full_attention"]}),
    "openai-gpt-oss-120b": (
        "gpt_oss",
        {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128},
    ),
    "GLM-4.7-Flash": ("glm4_moe", {}),
}
_HIDDEN, _HEAD, _PIECE_LETTERS, _END = 512, 32, 40, 2
_ALWAYS, _IS_CUE, _CUES, _SEEN, _PIECES = 0, 1, 2, 2 + _HEAD, 2 + 2 * _HEAD  # of the hidden state


def answer(template, said):
    """A short thought, and then a text or a call, as the family writes them after its prompt."""
    format = format_of(template)
    thought = format.reasoning.opens * ("gpt-oss" in template) + f"Hm.{format.reasoning.closes}"
    is_text = isinstance(said, str)
    return thought + (format.content.opens + said if is_text else write_calls(format.calls, [said]))


def _pieces(text, taken):
    """Each is a token of its own, so no two may be alike."""
    pieces, letters = [""], "".join(map(bytes_to_unicode().get, text.encode()))
    for letter in letters:
        if len(pieces[-1]) >= _PIECE_LETTERS and pieces[-1] not in (*taken, *pieces[:-1]):
            pieces.append("")
        pieces[-1] += letter
    while (len(pieces[-1]) < _PIECE_LETTERS and pieces[:-1]) or pieces[-1] in (
        *taken,
        *pieces[:-1],
    ):
        pieces[-2:] = ["".join(pieces[-2:])]
        assert pieces[:-1] or pieces[0] not in taken, "two answers are alike"
    return pieces


def save_scripted(folder, template, tasks, context):
    """A task is a list of steps, each a cue and what the model then says."""
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    steps = []
    for task in tasks:
        for rank, (cue, said) in enumerate(task):
            pieces = _pieces(answer(template, said), words)
            steps.append((cue, rank, range(len(words), len(words) + len(pieces))))
            words += pieces
    backend = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=source_of(template),
    )
    markup = list(tokenizer_for(template).wrapped.added_tokens_decoder.values())
    tokenizer.add_tokens([*markup, *(AddedToken(cue) for cue, _, _ in steps)])
    tokenizer.save_pretrained(folder)
    steps = [(tokenizer.convert_tokens_to_ids(cue), *rest) for cue, *rest in steps]
    _model(template, len(tokenizer), context, steps).save_pretrained(folder)
    return folder


@torch.no_grad()
def _model(template, vocabulary, context, steps):
    family, settings = FAMILIES[template]
    sizes = {"hidden_size": _HIDDEN, "head_dim": _HEAD, "num_hidden_layers": 2}
    sizes |= {"vocab_size": vocabulary, "max_position_embeddings": context}
    config = tiny_config(family, **sizes, **settings, rope_parameters=dict(_SLOW_ROTATION))
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if re.search(r"o_proj|out_proj|down_proj|embed_tokens|lm_head|1\.self_attn\.._proj", name):
            parameter.zero_()
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    attention, places = model.model.layers[1].self_attn, itertools.count(_PIECES)
    embedding[:, _ALWAYS] = 1
    head[_END, _ALWAYS] = 10
    attention.q_proj.weight[_HEAD - 1, _ALWAYS] = attention.k_proj.weight[_HEAD - 1, _IS_CUE] = 2
    if norm := getattr(attention, "k_norm", None):
        norm.weight += 20
    for at, (cue, rank, tokens) in enumerate(steps):
        embedding[cue, [_IS_CUE, _CUES + at]] = 1
        attention.v_proj.weight[at, _CUES + at] = attention.o_proj.weight[_SEEN + at, at] = 0.25
        head[tokens[0], _SEEN + at] = 1e4 * 100**rank
        for token, following in itertools.pairwise([*tokens, _END]):
            place = next(places)
            embedding[token, place], head[following, place] = 1, 1e14
    return model
