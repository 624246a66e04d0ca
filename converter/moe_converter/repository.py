"""Render the Triton models of a checkpoint, and put them in a repository atomically."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import jinja2

from moe_client.names import STREAM_SUFFIX, VLLM_SUFFIX
from moe_infinity.checkpoint.locate import find, from_hub_url, local_path
from moe_infinity.config import Config
from moe_infinity.errors import ConfigError, StorageError

FORMAT_VERSION = "1"

# Outputs of the streaming model that are sent when the input `return_<name>` is true.
OPTIONAL_OUTPUTS = {
    "finish_reason": "STRING",
    "logprobs": "STRING",
    "cumulative_logprob": "FP32",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
    "logits": "FP32",
}
_STAGING = ".moe-convert"


def quoted(text: str) -> str:
    """A protobuf text literal, whatever the text holds."""
    plain = {byte: chr(byte) for byte in range(32, 127)} | {ord('"'): '\\"', ord("\\"): "\\\\"}
    return '"' + "".join(plain.get(byte, f"\\{byte:03o}") for byte in os.fsencode(text)) + '"'


def served_name(model: str) -> str:
    """`org/name` is served as `org--name`, a GGUF file under its own name, and any other local
    checkpoint under its folder's.

    Triton puts the name, unquoted, in a shell command, so only harmless characters are kept.
    """
    path = local_path(model)
    name = (
        model.replace("/", "--") if path is None else (path if path.is_dir() else path.parent).name
    )
    if path is not None and path.suffix == ".gguf":
        name = re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
    return re.sub(r"^\.|^$|[^\w.+=@,:-]", "_", name)


def render(model: str, config: Config) -> dict[str, dict[str, str]]:
    """For each Triton model, the text of each of its files."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("moe_converter"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["quoted"] = quoted
    unary = served_name(model)
    stream = unary + STREAM_SUFFIX
    engine = {"checkpoint": str(local_path(model) or model), "config": json.dumps(config.given())}
    kinds = {
        unary: ("unary", "UnaryModel", {"stream_model": stream}),
        stream: ("stream", "StreamModel", engine),
        unary + VLLM_SUFFIX: ("vllm", None, {"stream_model": stream}),
    }

    def version(kind: str, adapter: str | None) -> dict[str, str]:
        if adapter is None:
            return {"1/README": "An ensemble has no code, but Triton needs this folder.\n"}
        code = templates.get_template("model.py.j2").render(module=kind, adapter=adapter)
        return {"1/model.py": code}

    return {
        name: {
            **version(kind, adapter),
            "config.pbtxt": templates.get_template(f"{kind}.pbtxt.j2").render(
                name=name,
                max_batch_size=config.max_batch_size,
                gpu=config.gpu_index,
                optional_outputs=OPTIONAL_OUTPUTS,
                parameters={"format_version": FORMAT_VERSION, **parameters},
            ),
        }
        for name, (kind, adapter, parameters) in kinds.items()
    }


def convert(model: str, config: Config, output: Path) -> str:
    """Add a checkpoint to the repository at `output`, and return the name that it is served under.

    The checkpoint must exist, but no weight is read or downloaded.
    """
    model, revision = from_hub_url(model, config.revision)
    if revision != config.revision:
        config = Config.parse(config, revision=revision)
    checkpoint = find(model, config.revision, with_code=config.trust_remote_code)
    folder = checkpoint.folder.resolve()
    if not checkpoint.is_gguf and folder in (
        output.resolve(),
        (output / served_name(model)).resolve(),
    ):
        raise ConfigError(f"the output would be written into the checkpoint {folder}")
    try:
        output.mkdir(parents=True, exist_ok=True)
        _install(render(model, config), output)
    except OSError as error:
        raise StorageError(f"cannot write the repository {output}: {error.strerror}") from error
    return served_name(model)


def _install(models: Mapping[str, Mapping[str, str]], output: Path) -> None:
    """Everything is written aside first, as loose files: Triton takes any folder for a model. Then
    a new model appears whole, by one rename, and an old one has each file replaced by one."""
    staging, lock = output / _STAGING, os.open(output, os.O_RDONLY)
    texts = {(name, file): text for name in models for file, text in models[name].items()}
    aside = {key: output / f"{_STAGING}.{at}" for at, key in enumerate(texts)}
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(staging, ignore_errors=True)  # left by a conversion that was killed
        for key, text in texts.items():
            with aside[key].open("w", encoding="ascii") as stream:
                stream.write(text)
                stream.flush()
                os.fsync(stream.fileno())
        engine_first = sorted(models, key=lambda name: not name.endswith(STREAM_SUFFIX))
        for name in engine_first:  # the others call it
            folder = output / name if (output / name).exists() else staging
            (folder / "1").mkdir(parents=True, exist_ok=True)
            for file in models[name]:
                aside[name, file].replace(folder / file)
            folder.rename(output / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        for path in aside.values():
            path.unlink(missing_ok=True)
        os.close(lock)


def read_parameters(model_config: Mapping[str, object]) -> dict[str, str]:
    """The parameters of a config.pbtxt, from the JSON that Triton makes of it."""
    entries = model_config.get("parameters")
    parameters = (
        {k: v["string_value"] for k, v in entries.items()} if isinstance(entries, dict) else {}
    )
    if parameters.get("format_version") != FORMAT_VERSION:
        raise ConfigError(
            f"this repository has format version {parameters.get('format_version')}, and this "
            f"release reads version {FORMAT_VERSION}; upgrade, or run moe-convert again"
        )
    return parameters
