"""Other servers' names for a request's fields: llama.cpp's, Ollama's, DeepSeek's, OpenRouter's."""

import uuid
from typing import Any

_SYNONYMS = {
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "n_cmpl": "n",
    "json_schema": "guided_json",
    "reasoning_budget_tokens": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
}
_LLAMA_CPP_LOOKS_BACK = 64  # tokens, for `repeat_penalty`

# Each with the values that turn it off.
OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier"), (0,)),
    **dict.fromkeys(("n_probs", "n_indent", "min_keep", "raw"), (0,)),
    "top_n_sigma": (-1, 0),
    "grammar": ("",),
    "lora": ([],),
    "reasoning_format": ("auto", "deepseek"),
}
# Settings of those samplers, and of how another server holds or runs a model.
NO_EFFECT = frozenset(
    {"mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base"}
    | {"dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "backend_sampling"}
    | {"id_slot", "n_keep", "n_cache_reuse", "timings_per_token", "keep_alive"}
    | {"num_ctx", "num_keep", "num_batch", "num_gpu", "num_thread", "main_gpu", "use_mmap"}
)


def in_our_words(fields: dict[str, Any]) -> dict[str, Any]:
    """Where a request has both spellings, ours counts."""
    given, ours = dict(fields), dict[str, Any]()
    if isinstance(given.get("options"), dict):
        given = given.pop("options") | given
    if "repeat_penalty" in given and "repetition_penalty" not in given:
        ours["repeat_last_n"] = _LLAMA_CPP_LOOKS_BACK
    ours |= {_SYNONYMS[name]: given.pop(name) for name in _SYNONYMS if name in given}
    if given.pop("cache_prompt", True) is False:
        ours["cache_salt"] = uuid.uuid4().hex
    for name in ("enable_thinking", "think", "thinking", "reasoning"):
        if (read := _thinking(given.get(name))) is not None:
            ours |= read
            del given[name]
    return ours | given


def _thinking(value: Any) -> dict[str, Any] | None:
    match value:
        case bool():
            return {"reasoning_effort": "medium" if value else "none"}
        case str():
            return {"reasoning_effort": value}
        case dict():
            is_off = value.get("type") == "disabled" or value.get("enabled") is False
            effort = "none" if is_off else value.get("effort") or "medium"
            budget = value.get("budget_tokens", value.get("max_tokens"))
            return {"reasoning_effort": effort, "thinking_token_budget": budget}
    return None
