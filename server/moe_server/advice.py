"""One sentence on what would make a model faster on this machine. Plain numbers."""

from dataclasses import dataclass

from moe_infinity.memory.units import MIB, mib
from moe_server.activity import Period

_STALLED = 0.2  # of the time, from which the disk comes first: memory is the cheapest cure
_WORTH_GIVING = 512 * MIB


@dataclass(frozen=True)
class Circumstances:
    absent_bytes: int  # of the experts that have no slot
    spare_bytes: int  # that the machine has beyond the limit
    kv_bytes: int
    cache_bytes: int
    is_building_store: bool = False
    is_batch_full: bool = False  # and others wait
    idle_cores: int = 0
    has_c_core: bool = True
    is_quantised: bool = True
    on_gpu: bool = False


def advise(period: Period | None, given: Circumstances) -> str:
    if period is None or not (whole := sum(period.spent.values())):
        return "Send a request, and this will say what holds the model back."
    if not given.has_c_core:
        return "The slow torch kernels are in use: install a C compiler, and reinstall."
    kind = "disk" if period.spent["disk"] >= _STALLED * whole else period.bottleneck
    cause, cure = {
        "disk": ("Waiting for the disk", _for_the_disk),
        "memory": ("Reading weights from memory", _for_memory),
        "compute": ("Arithmetic", _for_arithmetic),
    }[kind]
    return f"{cause} takes {period.spent[kind] / whole:.0%} of the time: {cure(given)}."


def _for_the_disk(given: Circumstances) -> str:
    if not given.absent_bytes:
        return "every expert fits, so that ends once each has been read"
    if given.spare_bytes >= min(_WORTH_GIVING, given.absent_bytes):
        more = mib(min(given.spare_bytes, given.absent_bytes))
        return f"raise --memory-limit by {more}, which this machine has to spare"
    if given.is_building_store:
        return "reads will be smaller once the store is built"
    if given.kv_bytes > given.cache_bytes / 2:
        return f"shorter conversations would give experts up to {mib(given.kv_bytes)} more"
    if given.is_batch_full:
        return "raise --max-batch-size, so that more requests share each read"
    return f"add memory (all experts need {mib(given.absent_bytes)} more), or use a faster disk"


def _for_memory(given: Circumstances) -> str:
    if given.is_batch_full:
        return "raise --max-batch-size, so that more requests share each weight"
    if not given.is_quantised:
        return "a 4-bit file of this model would have far fewer bytes to read"
    if given.idle_cores and not given.on_gpu:
        return f"raise --num-threads by {given.idle_cores}"
    return "send several requests at once, as they share each weight" + ", or use a GPU" * (
        not given.on_gpu
    )


def _for_arithmetic(given: Circumstances) -> str:
    if given.on_gpu:
        return "start prompts alike, so that more of them is cached"
    if given.idle_cores:
        return f"raise --num-threads by {given.idle_cores}"
    return "use more cores or a GPU, or start prompts alike, so that more of them is cached"
