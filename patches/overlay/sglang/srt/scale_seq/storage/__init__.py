"""The hierarchical cache's `file` backend: pages of KV that outlive the server."""
