"""Hold a call with tensors to the limits that were set. A server's defaults do not bind it."""

from collections.abc import Mapping
from typing import Any

from moe_infinity.config import Config
from moe_infinity.errors import RequestError, TooLongError

_DEFAULT_NEW_TOKENS = 20  # transformers'


def check_prompt(config: Config, rows: int, length: int, cached: int) -> None:
    limits = config.given()
    for key, count, what in (
        ("max_batch_size", rows, "rows"),
        ("max_input_len", length, "prompt tokens"),
        ("max_model_len", cached + length, "tokens"),
    ):
        if count > (limits.get(key) or count):
            raise RequestError(f"{count} {what} exceed {key} of {limits[key]}")


def limit_answer(
    config: Config, module: Any, length: int, options: Mapping[str, Any]
) -> dict[str, int]:
    """What to add to `generate`'s `options`. A length that the call asks for is refused if it is
    too long, and the checkpoint's default is lowered."""
    if module.config.is_encoder_decoder:
        length = 1  # the decoder's first token
    limits, used = config.given(), {"max_output_len": 0, "max_model_len": length}
    rooms = {key: limits[key] - used[key] for key in used if limits.get(key)}
    if not rooms:
        return {}
    key, room = min(rooms.items(), key=lambda item: item[1])
    given = vars(options["generation_config"]) if options.get("generation_config") else {}
    asked = _new_tokens(length, options, given)
    usual = _new_tokens(length, vars(module.generation_config)) or _DEFAULT_NEW_TOKENS
    if (asked or 1) > room:
        raise TooLongError(f"{asked or 1} new tokens exceed {key} of {limits[key]}")
    return {"max_new_tokens": min(usual, room) if asked is None else asked}


def _new_tokens(length: int, *settings: Mapping[str, Any]) -> int | None:
    """The earlier settings come first."""
    for name, counted in (("max_new_tokens", 0), ("max_length", length)):
        for each in settings:
            if each.get(name) is not None:
                return int(each[name]) - counted
    return None
