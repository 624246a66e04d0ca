"""The engine behind Triton's Python backend, the launcher and the OpenAI gateway: `moe-serve`."""
