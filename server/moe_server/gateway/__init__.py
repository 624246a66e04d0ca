"""OpenAI's and Anthropic's APIs, over Triton's gRPC. It holds no model and no tokenizer."""
