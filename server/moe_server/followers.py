"""The ranks after the first. Rank 0 lives in Triton, and starts these on its own host.

For several hosts, give Triton torchrun's variables for rank 0, and on each other host run
`python -m moe_server.followers CHECKPOINT CONFIG_JSON` with its own.
"""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile

import torch.distributed as dist

from moe_infinity.checkpoint.locate import locate
from moe_infinity.config import Config
from moe_infinity.distributed.ranks import STEP_TIMEOUT
from moe_infinity.engine.engine import follow
from moe_infinity.errors import MoEError
from moe_infinity.loading.load import load_checkpoint
from moe_server import lifetime
from moe_server.logs import send_logs

log = logging.getLogger("moe_server.followers")  # its name is `__main__` in a follower


class Followers:
    def __init__(self, checkpoint: str, config: Config) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        size = config.tensor_parallel_size
        if size == 1 or "RANK" in os.environ:
            return
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # with a file to meet at, no other port is opened
        self._folder = tempfile.TemporaryDirectory(prefix="moe-ranks-", dir=lifetime.scratch())
        meeting = f"file://{self._folder.name}/ranks"
        command = [shutil.which("python3") or sys.executable, "-m", __name__, checkpoint]
        self._processes = [
            subprocess.Popen([*command, json.dumps(config.given()), meeting, str(rank)])
            for rank in range(1, size)
        ]
        _join(meeting, 0, size)

    def any_died(self) -> bool:
        return any(process.poll() is not None for process in self._processes)

    def close(self, seconds: float = 10) -> None:
        for process in self._processes:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        if self._processes:
            dist.destroy_process_group()
            self._folder.cleanup()


def _join(meeting: str, rank: int, size: int) -> None:
    dist.init_process_group("gloo", meeting, STEP_TIMEOUT, size, rank)


def main(checkpoint: str, config_json: str, meeting: str | None = None, rank: str = "") -> None:
    send_logs()
    config = Config.parse(json.loads(config_json))
    if meeting is not None:
        lifetime.die_with_parent()
        _join(meeting, int(rank), config.tensor_parallel_size)
    try:
        found = locate(checkpoint, config.revision, with_code=config.trust_remote_code)
        follow(load_checkpoint(found, config, prefer_store=True))
    except MoEError as error:
        log.error("error: %s", error)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
