"""What a checkpoint's Triton models add to its name."""

STREAM_SUFFIX = "--stream"
VLLM_SUFFIX = "--vllm"
