"""A layer's states for a server, which no order of calls can make stale."""
