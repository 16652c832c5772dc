"""The devices' side of sampling: the KV cache, its programs, and which episodes decode when."""
