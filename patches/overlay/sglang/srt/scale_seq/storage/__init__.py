"""The host cache, and its `file` backend: pages of KV that outlive the server.

sglang names a page by its tokens and the model's path, so other weights at that path, an update or
another adapter would read it. It also trusts a file's content.

Drop when: sglang names pages by the weights' content, and takes a damaged page for a miss.
"""
