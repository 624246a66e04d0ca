"""Choose a spec's executor, once."""

from moe_infinity.kernels.native import NativeKernels
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.device.program import DeviceProgram
from moe_infinity.runtime.native import NativeProgram
from moe_infinity.runtime.program import Program, Runtime
from moe_infinity.runtime.reference import TorchProgram


def compile_spec(spec: ModelSpec, runtime: Runtime) -> Program:
    if runtime.gpu:
        return DeviceProgram(spec, runtime, compile_spec)
    parts = (runtime.weights[op.parts] for op in spec.ops if isinstance(op, ops.Experts))
    is_native = isinstance(runtime.kernels, NativeKernels) and all(x.is_described for x in parts)
    return (NativeProgram if is_native else TorchProgram)(spec, runtime)
