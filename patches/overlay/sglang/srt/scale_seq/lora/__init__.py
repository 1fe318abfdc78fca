"""LoRA adapters on the seven projections, behind sglang's own flags and routes.

sglang's LoRA kernels count a token as one row, and our fused GEMMs bypass its layers. It also
applies some adapters in part, needs a GPU, and miscounts the requests that an unload waits for.

Drop when: sglang's LoRA serves a token of several rows, on a CPU too.
"""
