"""What a valid checkpoint and a valid launch are.

The server and `scale-seq` both import this package, so it needs neither torch nor sglang, and its
own imports are relative. Stock Qwen3 ignores fields and tensors that it does not know, and leaves
missing tensors uninitialised.
"""
