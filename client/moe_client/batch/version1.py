"""Outputs of version 1. Their digests are made differently, and some rows were read differently."""

import contextlib
import shlex

from moe_client.apis.base import ApiError
from moe_client.batch.header import folded
from moe_client.batch.output import digest_of
from moe_client.batch.recipe import SETTINGS, Fields, Recipe
from moe_client.batch.rows import Row
from moe_client.batch.tasks import RESULTS, OpenAiTask, Task

_SETTINGS = SETTINGS - {"cache_salt"}


def digest(row: Row, recipe: Recipe) -> int:
    names = "system", "raw", "instruction", "column", "template"
    options = {"max_tokens": None, "temperature": 0.0, "seed": None} | recipe.options
    settings = {name: getattr(recipe, name) for name in names} | {"options": options}
    return digest_of([row.value, row.error, digest_of(settings)])


def difference(row: Row, task: Task, recipe: Recipe) -> str | None:
    """What version 1 made of this row that would not be made of it now."""
    if isinstance(task, OpenAiTask):
        with contextlib.suppress(ApiError):  # a bad row then, too
            if ignored := task.options_used():
                return f"ignored the option for {min(ignored)} (to go on so, leave that out)"
        return None
    fields = Fields(row, recipe)
    spelled = {folded(x): x for x in ("id", "prompt", "messages", *_SETTINGS, *recipe.columns)}
    keys: dict[str, str] = {}  # by the name that version 1 gave them
    for key in fields.values:
        if (first := keys.setdefault(spelled.get(folded(key), key), key)) != key:
            return f"took the columns {first} and {key} for one"
        if key in RESULTS and f"input_{key}" in fields.values:
            return f"could confuse the columns {key} and input_{key}"
    return _in_columns(fields, recipe, keys) or _in_settings(fields, recipe, keys)


def _in_columns(fields: Fields, recipe: Recipe, keys: dict[str, str]) -> str | None:
    if fields.id_key != keys.get("id"):
        return f"did not take {fields.id_key} for the id"
    if recipe.column == "prompt" and fields.values.get(keys.get("messages", "messages")):
        return "sent `messages` in place of --column"
    renamed = [name for name in recipe.columns if recipe.template and keys.get(name, name) != name]
    return f"renamed the column {keys[renamed[0]]} to {renamed[0]}" if renamed else None


def _in_settings(fields: Fields, recipe: Recipe, keys: dict[str, str]) -> str | None:
    filled = {key for key, value in fields.values.items() if value not in ("", None)}
    names = _SETTINGS - set(recipe.columns) | {"system"}
    then = {key for name, key in keys.items() if name in names}
    if then & filled != set(fields.settings().values()) & filled:
        flag = f"--settings {shlex.quote(','.join(sorted(then)))}"
        return f"took other columns for settings (to go on so, give {flag})"
    if recipe.raw and "messages" not in keys and (recipe.system or keys.get("system") in filled):
        return "dropped the system message"
    return None
