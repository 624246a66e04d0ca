"""What a checkpoint's Triton models add to its name."""

STREAM_SUFFIX = "--stream"
VLLM_SUFFIX = "--vllm"

PROBE_ID = "moe-probe"  # of a health check's request, which is left out of the log

KEY_VARIABLE = "MOE_API_KEY"
HTTP_KEY_HEADER = "x-api-key"
GRPC_KEY_HEADER = f"triton-grpc-protocol-{HTTP_KEY_HEADER}"  # Triton adds the prefix
