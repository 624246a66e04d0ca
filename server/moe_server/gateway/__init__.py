"""OpenAI's API, over Triton's gRPC. It holds no model and no tokenizer."""
