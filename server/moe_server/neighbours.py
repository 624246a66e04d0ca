"""Share the machine's memory among the models of one repository."""

import ast
import json
import re
from pathlib import Path

from moe_client.names import STREAM_SUFFIX
from moe_infinity.config import Config
from moe_infinity.memory.host import available_bytes

_CONFIG = re.compile(r'key:\s*"config"\s*value:?\s*{\s*string_value:\s*("(?:[^"\\]|\\.)*")')


def with_its_share(config: Config, folder: Path) -> Config:
    """Models with a limit get it, and those without divide the rest. `folder` is the model's."""
    paths = folder.parent.glob(f"*{STREAM_SUFFIX}/config.pbtxt")
    limits = [_limit(path) for path in paths if path.parent != folder]
    if config.memory_limit or not limits:
        return config
    left = max(0.01, 1 - sum(limits) / available_bytes())
    ratio = config.host_memory_ratio * left / (1 + limits.count(0))
    return Config.parse(config, host_memory_ratio=ratio)


def _limit(path: Path) -> int:
    found = _CONFIG.search(path.read_text(errors="replace"))
    given = json.loads(ast.literal_eval(found[1])) if found else {}
    return Config.parse({"memory_limit": given.get("memory_limit")}).memory_limit or 0
