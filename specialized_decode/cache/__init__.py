"""The KV cache and the GDN state of open sequences."""
