import json

import pytest

from moe_infinity.config import Config
from moe_infinity.errors import ConfigError


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1.5GiB", 3 << 29),
        ("12 GB", 12 * 10**9),
        (4096, 4096),
        ("2Gi", 2 << 30),
        ("2g", 2 * 10**9),
    ],
)
def test_sizes(text, size):
    assert Config.parse({"memory_limit": text}).memory_limit == size


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"memory_limt": 1}, "unknown config key 'memory_limt'.*'memory_limit'"),
        ({"memory_limit": "lots"}, "memory_limit.*lots"),
        ({"memory_limit": "1,536MiB"}, "could mean 1536MiB or 1.536MiB"),
        ({"memory_limit": "1,5GB"}, "could mean 15GB or 1.5GB"),
        ({"memory_limit": "2,000,000,000"}, "2000000000 or.*without commas"),
        ({"memory_limit": "50%"}, "host_memory_ratio"),
        ({"memory_limit": "2048"}, "no unit.*2048MiB"),
        ({"memory_limit": "2 GB RAM"}, "should be a size"),
        ({"memory_limit": 0}, "memory_limit"),
        ({"host_memory_ratio": 1.5}, "host_memory_ratio"),
        ({"dtype": "int8"}, "dtype.*bfloat16"),
        ({"device": "tpu"}, "device.*cuda"),
        ([1], "list"),
        ("no/such.json", "no/such.json"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(ConfigError, match=message):
        Config.parse(values)


def test_a_key_with_two_values_is_named(tmp_path):
    (path := tmp_path / "a.json").write_text('{"memory_limit": "1GiB", "memory_limit": "8GiB"}')
    with pytest.raises(ConfigError, match="'memory_limit' has two values"):
        Config.parse(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = json.dumps({"offload_path": "~/mes modèles", "device": 0}, indent=1, ensure_ascii=False)
    (tmp_path / "é f.json").write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
    config = Config.parse("~/é f.json")
    assert (config.offload_path, config.device) == (tmp_path / "mes modèles", "cuda:0")
    assert Config.parse(config.given()) == config
