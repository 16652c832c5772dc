"""The host's side of sampling: episodes and games in progress, and the threads of their environments."""
