import gc
import os
import tempfile

import pytest
import torch
import transformers
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

from moe_perf import llama_build
from serving import KEY, serve
from tiny import load_reference, save_byte_tokenizer, save_tiny

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["MOE_API_KEY"] = KEY
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder():
    """Stores and tools go to a folder of the run's own; downloads stay where they are."""
    (llama := llama_build.home()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_HOME": constants.HF_HOME, "XDG_CACHE_HOME": folder}
        os.environ["XDG_STATE_HOME"] = f"{folder}/state"
        llama_build.home().parent.mkdir()
        llama_build.home().symlink_to(llama)
        yield


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A float32 Mixtral with a tokenizer. Tests that change a checkpoint copy it first."""
    folder = tmp_path_factory.mktemp("checkpoints") / "tiny"
    save_tiny(folder, "mixtral", sliding_window=None, max_position_embeddings=32768)
    return save_byte_tokenizer(folder)


@pytest.fixture(scope="session")
def reference(checkpoint):
    return load_reference(checkpoint)


@pytest.fixture(scope="session")
def packable(tmp_path_factory):
    """A bfloat16 Granite, in sizes that a store can pack and quantise."""
    sizes = {"hidden_size": 128, "intermediate_size": 64}
    return save_tiny(tmp_path_factory.mktemp("packable"), "granitemoe", torch.bfloat16, **sizes)


@pytest.fixture(scope="session")
def server(checkpoint):
    flags = "--max-batch-size", 16, "--max-input-len", 400, "--max-output-len", 20000
    flags += "--api-key", KEY, "--allowed-origin", "http://chat.test"
    flags += "--allowed-host", "proxy.test"
    with serve("tiny", "--model", checkpoint, *flags, openai=True) as served:
        yield served
