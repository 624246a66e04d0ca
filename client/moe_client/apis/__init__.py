"""Public APIs as thin schemas over the client, for the gateway and for batch files."""
