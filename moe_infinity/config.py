"""The one validated, frozen config."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from moe_infinity.errors import ConfigError, explain

_LEAST_BARE_SIZE = 1 << 20


def _device_name(value: object) -> str:
    name = f"cuda:{value}" if str(value).isdecimal() else str(value)
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise ValueError("should be 'auto', 'cpu', 'cuda' or 'cuda:N'")
    return name


def _dtype_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _size(value: object) -> object:
    """`ByteSize` reads as much of a text as it can, so it is given only what is all a size."""
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"\s*([0-9][0-9.,]*|\.[0-9]+)\s*([A-Za-z]*|%)\s*", value)):
        raise ValueError("should be a size, such as 1.5GiB or 800MB")
    number, unit = match.groups()
    if unit == "%":
        raise ValueError("should be a size; for a share of the memory, set host_memory_ratio")
    if "," in number or number.count(".") > 1:
        whole, decimal = re.sub("[.,]", "", number), number.replace(",", ".")
        raise ValueError(f"could mean {whole}{unit} or {decimal}{unit}; write it without commas")
    if not unit and float(number) < _LEAST_BARE_SIZE:
        raise ValueError(f"has no unit, and would be bytes; write {number}MiB or {number}GiB")
    return number + unit + "B" * unit.lower().endswith("i")


Size = Annotated[ByteSize, BeforeValidator(_size), Field(gt=0)]
Ratio = Annotated[float, Field(gt=0, le=1)]
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
DType = Annotated[Literal["bfloat16", "float16", "float32"], BeforeValidator(_dtype_name)]
ConfigSource: TypeAlias = "Config | Mapping[str, Any] | str | os.PathLike[str] | None"


class Config(BaseModel):
    """Each description is also the help text of the key's command-line flag."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    memory_limit: Size | None = Field(
        None, description="Bound on the whole process's resident memory, such as 1.5GiB."
    )
    host_memory_ratio: Ratio = Field(
        0.9, description="Share of the available memory to use when there is no limit."
    )
    device: Annotated[str, BeforeValidator(_device_name)] = Field(
        "auto", description="auto, cpu, cuda, cuda:N, or just N."
    )
    device_memory_ratio: Ratio = Field(0.9, description="Share of the GPU's free memory to use.")
    enforce_eager: bool = Field(False, description="On a GPU, decode without CUDA graphs.")
    offload_path: Annotated[UserPath | list[UserPath], Field(union_mode="left_to_right")] | None = (
        Field(
            None, description="Folder for the packed weight store; or one on each of several disks."
        )
    )
    dtype: DType | None = Field(
        None, description="Type of KV memory and logits: bfloat16, float16 or float32."
    )
    quantize: Literal["int8", "int4"] | None = Field(
        None, description="int8 or int4: a smaller, lossy store."
    )
    prefetch: bool = Field(True, description="Load predicted experts ahead.")
    trace_path: UserPath | None = Field(None, description="File that keeps activation traces.")
    trace_capacity: int = Field(1000, ge=0, description="How many traces are kept.")
    enable_prefix_caching: bool = Field(True, description="Reuse the state of earlier prompts.")
    prefix_cache_path: UserPath | None = Field(
        None, description="Folder that keeps long prompts' state across restarts."
    )
    prefix_cache_size: Size = Field(ByteSize(8 << 30), description="Most that it may hold.")
    num_threads: Annotated[int, Field(gt=0, le=1024)] | None = Field(
        None, description="Compute threads."
    )
    max_batch_size: int = Field(64, gt=0, le=4096, description="Most sequences in one step.")
    max_input_len: PositiveInt | None = Field(None, description="Most tokens in a prompt.")
    max_output_len: PositiveInt | None = Field(None, description="Most new tokens in an answer.")
    max_model_len: Annotated[int, Field(gt=1)] | None = Field(
        None, description="Most tokens in a prompt and its answer together."
    )
    tensor_parallel_size: PositiveInt = Field(1, description="Ranks that share the model.")
    chat_template: UserPath | None = Field(
        None, description="A Jinja file to use in place of the checkpoint's chat template."
    )
    served_model_name: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="The name that clients ask for."
    )
    revision: str | None = Field(None, description="Branch, tag or commit of a hub checkpoint.")
    trust_remote_code: bool = Field(False, description="Run the checkpoint's own Python code.")

    @model_validator(mode="after")
    def _check_prefix_cache_path(self) -> Self:
        if self.prefix_cache_path and self.tensor_parallel_size > 1:
            raise ValueError("prefix_cache_path is not supported with several ranks")
        if self.prefix_cache_path and not self.enable_prefix_caching:
            raise ValueError("prefix_cache_path needs enable_prefix_caching")
        return self

    @classmethod
    def parse(cls, source: ConfigSource = None, **overrides: object) -> Self:
        """From nothing, a mapping, or the path of a JSON file."""
        if isinstance(source, Config):
            values = source.given()
        elif isinstance(source, str | os.PathLike):
            values = _read_json(Path(source).expanduser())
        else:
            values = {} if source is None else source  # type: ignore[assignment]
        if not isinstance(values, Mapping):
            raise ConfigError(f"a config maps keys to values; got a {type(values).__name__}")
        try:
            return cls.model_validate({**values, **overrides})
        except ValidationError as error:
            raise ConfigError(explain(error, "config key", cls.model_fields)) from None

    @property
    def gpu_index(self) -> int | None:
        """The GPU that `device` names, if it names one."""
        return int(self.device.partition(":")[2] or 0) if self.device.startswith("cuda") else None

    @property
    def offload_paths(self) -> list[Path]:
        given = self.offload_path or []
        return list(dict.fromkeys(given)) if isinstance(given, list) else [given]

    def given(self) -> dict[str, Any]:
        """The keys that the user set, as JSON values."""
        return self.model_dump(mode="json", exclude_unset=True)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_unambiguous)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read the config file {path}: {error}") from None


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key, value in pairs:
        if value is not values[key] and value != values[key]:
            raise ValueError(f"the key {key!r} has two values")
    return values


def cache_folder() -> Path:
    """Where this project keeps what it can build again: stores, tools, benchmark peers."""
    return platformdirs.user_cache_path("moe-infinity")


def default_stores() -> Path:
    return cache_folder() / "stores"
