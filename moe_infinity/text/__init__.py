"""Text in and out: the tokenizer, chat templates, reasoning and tool calls, and grammars."""
