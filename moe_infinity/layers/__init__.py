"""What we compute ourselves: experts, routers, linear layers, attention."""
