"""Render the Triton models of a checkpoint, and put them in a repository atomically."""

import codecs
import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import jinja2
from filelock import lock_descriptor

from moe_client.names import STREAM_SUFFIX, VLLM_SUFFIX
from moe_infinity.checkpoint.gguf.file_names import is_gguf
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
_STAGING = ".moe-convert-"  # and a UUID, which no one else's file has

Models = Mapping[str, Mapping[str, str]]  # for each Triton model, the text of each of its files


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
    if path is not None and is_gguf(path):
        name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", path.name)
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

    The checkpoint must exist, but no weight is read or downloaded. Models that are there already
    are replaced only if they are exactly what was written for this checkpoint.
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
        with _locked(output):
            models = render(model, config)
            _refuse_foreign(model, models, output)
            _install(models, served_name(model) + STREAM_SUFFIX, output)
    except OSError as error:
        raise StorageError(f"cannot write the repository {output}: {error.strerror}") from error
    return served_name(model)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = os.open(folder, os.O_RDONLY)
    try:
        lock_descriptor(lock)
        yield
    finally:
        os.close(lock)


def _refuse_foreign(model: str, models: Models, output: Path) -> None:
    """A conversion that was killed can leave some files new and some old, so either will do."""
    ours = [models, _written_before(model, output)]
    there = [output / name for name in models if os.path.lexists(output / name)]
    for folder in there:
        if folder.is_dir() and not any(folder.iterdir()):
            continue
        for file in models[folder.name]:
            path, texts = folder / file, [each[folder.name][file].encode() for each in ours if each]
            if file != "config.pbtxt" and not os.path.lexists(path):
                continue  # without a config, though, it is a model that Triton configures itself
            if path.is_symlink() or not path.is_file() or path.read_bytes() not in texts:
                raise ConfigError(
                    f"{folder} was written by hand, edited, or made for another checkpoint (see "
                    f"its {file}). To replace it, remove {' and '.join(x.name for x in there)} "
                    f"from {output}; or choose another --output"
                )


def _written_before(model: str, output: Path) -> Models | None:
    """What converting this checkpoint gives with the settings that the repository has."""
    path = output / (served_name(model) + STREAM_SUFFIX) / "config.pbtxt"
    try:
        (literal,) = re.findall(r'"config" value { string_value: "(.*)" }', path.read_text("ascii"))
        settings = dict(json.loads(codecs.decode(literal, "unicode_escape")))
        return render(model, Config.parse(settings))
    except (OSError, ValueError, TypeError):
        return None


def _install(models: Models, engine: str, output: Path) -> None:
    """Everything is written aside first, as loose files: Triton takes any folder for a model. Then
    a new model appears whole, by one rename, and an old one has each file replaced by one."""
    staging = output / f"{_STAGING}{uuid.uuid4().hex}"
    texts = {(name, file): text for name in models for file, text in models[name].items()}
    aside = {key: output / f"{staging.name}.{at}" for at, key in enumerate(texts)}
    # A new engine comes first, as the others call it. An old one goes last, as it holds the
    # settings that prove the others ours.
    callers = [name for name in models if name != engine]
    try:
        for key, text in texts.items():
            with aside[key].open("x", encoding="ascii") as stream:
                stream.write(text)
                stream.flush()
                os.fsync(stream.fileno())
        for name in [*callers, engine] if (output / engine).exists() else [engine, *callers]:
            folder = output / name if (output / name).exists() else staging
            (folder / "1").mkdir(parents=True, exist_ok=True)
            for file in models[name]:
                aside[name, file].replace(folder / file)
            folder.rename(output / name)
    finally:
        _clear_staging(output)


def _clear_staging(output: Path) -> None:
    """Also that of a conversion that was killed."""
    for path in output.glob(_STAGING + "[0-9a-f]" * 32 + "*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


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
