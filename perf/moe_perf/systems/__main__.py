"""One measurement: a job in a JSON file in, and its timings out beside it."""

import importlib
import json
import sys
from pathlib import Path

from moe_perf.peak import peak_bytes
from moe_perf.systems import Setup, System

job_file = Path(sys.argv[1])
job = json.loads(job_file.read_bytes())
module, name = job["system"].split(".")
system: System = getattr(importlib.import_module(f"moe_perf.systems.{module}"), name)(
    Setup(**job["setup"])
)
for batch in job["warm_up"]:
    system.run(batch, 2)
timings, counters = [], []
for batches, new in job["runs"]:
    before = system.counters()
    timings.append([system.run(batch, new) for batch in batches])
    counters.append({name: count - before[name] for name, count in system.counters().items()})
result = {"timings": timings, "counters": counters, "peak_bytes": peak_bytes()}
result["stats"] = system.close()
job_file.with_name("result.json").write_text(json.dumps(result))
