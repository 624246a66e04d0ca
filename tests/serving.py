"""Run the real `moe-serve`, and speak to it as a plain tritonclient program would."""

import contextlib
import json
import os
import queue
import re
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from harness import BIN, wait_for
from moe_client.names import GRPC_KEY_HEADER, HTTP_KEY_HEADER
from moe_server.endpoints import Endpoints

KEY = "sesame"
GRPC_KEY, HTTP_KEY = {GRPC_KEY_HEADER: KEY}, {HTTP_KEY_HEADER: KEY}


@dataclass
class Served:
    process: psutil.Popen
    endpoints: Endpoints
    openai_port: int
    log_path: Path
    name: str

    @property
    def url(self):
        return self.endpoints.address(self.endpoints.grpc)

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def gateway(self):
        return f"http://127.0.0.1:{self.openai_port}"

    def post(self, path, body, **headers):
        """The gateway's status and JSON."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.gateway + path, data, HTTP_KEY | headers)
        try:
            response = urllib.request.urlopen(request, timeout=240)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, json.load(response)

    def metric(self, name):
        return self.endpoints.metric(name)

    def wait_until_idle(self):
        time.sleep(0.3)  # until the metrics are next published
        wait_for(lambda: self.metric("moe_batch_size") + self.metric("moe_queue_depth") == 0, 5)
        assert self.metric("moe_kv_bytes") == 0

    @property
    def shared_memory_prefix(self):
        """Of the names of this server's regions in /dev/shm."""
        commands = " ".join(word for p in self.process.children() for word in p.cmdline())
        return re.search(r"shm-region-prefix-name=(\S+)", commands)[1]

    def engine_process(self):
        stubs = [p for p in self.process.children(recursive=True) if "stub" in p.cmdline()[0]]
        return next(stub for stub in stubs if "--stream" in stub.cmdline()[1])

    def unary(
        self, ids, new_tokens, temperature=0.0, outputs=("output_ids",), timeout=240, **extra
    ):
        ids = np.array(ids, dtype=np.int32)
        arrays = {
            "input_ids": ids,
            "tensor_of_seq_len": np.zeros((len(ids), new_tokens), dtype=np.int32),
            "temperature": np.broadcast_to(np.float32(temperature).reshape(-1, 1), (len(ids), 1)),
        }
        wanted = [triton.InferRequestedOutput(name) for name in outputs]
        with triton.InferenceServerClient(self.url) as client:
            return client.infer(
                self.name,
                inputs(arrays | extra),
                outputs=wanted,
                client_timeout=timeout,
                headers=GRPC_KEY,
            )

    def stream(self, request=None, suffix="--stream", **arrays):
        """Every response of the streaming model, or its error raised."""
        responses, results = queue.Queue(), []
        with triton.InferenceServerClient(self.url) as client:
            client.start_stream(lambda result, error: responses.put(error or result), 240, GRPC_KEY)
            client.async_stream_infer(
                self.name + suffix,
                inputs(arrays),
                enable_empty_final_response=True,
                **request or {},
            )
            while True:
                if isinstance(result := responses.get(timeout=240), Exception):
                    raise result
                results += [result] * bool(result.get_response().outputs)
                if result.get_response().parameters["triton_final_response"].bool_param:
                    return results


def inputs(values):
    """A dict becomes JSON, and any other single value a [1, 1] tensor."""
    made = []
    for name, value in values.items():
        array = json.dumps(value) if isinstance(value, dict) else value
        if isinstance(array, str | bytes):
            array = np.array([[array.encode() if isinstance(array, str) else array]], dtype=object)
        array = np.ascontiguousarray([[array]] if isinstance(array, bool) else array)
        made.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        made[-1].set_data_from_numpy(array)
    return made


@contextlib.contextmanager
def serve(name, *flags, openai=False, command=BIN / "moe-serve", **options):
    """Its `log` has Triton's own too."""
    endpoints, openai_port = Endpoints.unused(), Endpoints.unused().http
    ports = [f"--{kind}-port={getattr(endpoints, kind)}" for kind in ("http", "grpc", "metrics")]
    gateway = f"--openai-port={openai_port}" if openai else "--no-gateway"
    # The tests' clients have the key in their environment; a server has it only from a flag.
    options["env"] = options.get("env", os.environ) | {"MOE_API_KEY": ""}
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = psutil.Popen(
            [command, *map(str, flags), *ports, gateway, "--triton-log=-"],
            stdout=log,
            stderr=subprocess.STDOUT,
            **options,
        )
        served = Served(process, endpoints, openai_port, Path(log.name), name)
        try:
            wait_for(lambda: "is ready" in served.log or process.poll() is not None, 240)
            assert process.poll() is None, served.log
            yield served
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait(60)
            print(served.log)
