"""How a model spells reasoning and tool calls, and how that is learnt from its template."""
