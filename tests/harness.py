"""Ways of driving the product that several tests share."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

from moe_infinity.config import Config
from moe_infinity.engine.engine import Engine
from moe_infinity.engine.params import SamplingParams
from moe_infinity.engine.request import Prompt, Request
from moe_infinity.loading.load import load
from moe_infinity.storage.reader import FileReader
from tiny import VOCABULARY

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
CSRC = ROOT / "moe_infinity" / "csrc"
BIN = Path(sys.executable).parent


def random_prompts(*lengths, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


PROMPTS = random_prompts(19, 5, 11)


def greedy(model, prompt, count=8, **options):
    """New tokens from anything that has transformers' `generate`, with no early stop."""
    ids = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(ids), "eos_token_id": None} | options
    output = model.generate(ids, max_new_tokens=count, do_sample=False, **options)
    return output[0, -count:].tolist()


def shrink_cache(model, slots=1):
    """Hold a MoE or a LoadedModel to so many slots, whatever its budget would allow."""
    cache = getattr(model, "_model", model).pager.cache
    cache.resize(slots)
    cache.most_slots = min(slots, cache.most_slots)
    return model


def fail_planned_reads(monkeypatch):
    """In models that load from now on. Every read then goes on to Python, where a test can stand in
    for the disk."""
    real = FileReader.open_file
    monkeypatch.setattr(
        FileReader, "open_file", lambda *each: real(*each)._replace(direct=-1, buffered=-1)
    )


def assert_close(ours, expected, tolerance=2e-4):
    assert ours.shape == expected.shape
    assert (ours - expected).abs().max() <= tolerance * expected.abs().max()


def assert_idle(model):
    """No slot has leaked."""
    cache = getattr(model, "_model", model).pager.cache
    census = cache.census()
    assert census["pinned"] == 0
    assert census["free"] + census["loading"] + census["cached"] == cache.capacity


@contextlib.contextmanager
def engine_for(checkpoint, slots=None, **config):
    model = load(checkpoint, Config.parse(config))
    with contextlib.closing(Engine(shrink_cache(model, slots) if slots else model)) as engine:
        yield engine


class Job:
    """A request to an engine, submitted at once."""

    def __init__(self, engine, *prompts, request=None, decode=None, constraint=None, **params):
        self._done, self.reports, self.endings = threading.Event(), 0, 0
        params = {"max_tokens": 8, "temperature": 0, "ignore_eos": True} | params
        rows = [
            Prompt(prompt, SamplingParams.parse(params), constraint, decode) for prompt in prompts
        ]
        self.request = Request(rows, self._on_progress, **request or {})
        engine.submit(self.request)

    def _on_progress(self, request):
        self.reports += 1
        if request.done:
            self.endings += 1
            self._done.set()

    def wait(self):
        assert self._done.wait(240), "the engine never answered"
        if self.request.error is not None:
            raise self.request.error
        return self.request.completions

    def answers(self):
        return [sequence.answer for sequence in self.wait()]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return found


def run(command, *arguments, check=True, timeout=300, **options):
    """One of the installed commands, or `python`."""
    done = subprocess.run(
        [BIN / command, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def copy_of_checkout(folder):
    built = "*.so", "build", "dist", "*.egg-info", "results", "wheels"
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", *built))


def open_files():
    return len(os.listdir("/proc/self/fd"))
