"""Read reasoning, content and tool calls out of an answer, as its text arrives."""
