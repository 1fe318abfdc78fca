"""The flags that change only speed and that we cannot honour. They get a line in the log."""

# Fields of ServerArgs that must stay off.
OFF = """
enable_dynamic_chunking enable_pdmux enable_dp_attention enable_dp_lm_head enable_prefill_cp
enable_prefill_context_parallel enable_dsa_prefill_context_parallel enable_cp_decode_attn_tp
enable_two_batch_overlap enable_single_batch_overlap enable_attn_tp_input_scattered enable_symm_mem
enable_torch_compile cuda_graph_persistence enable_page_major_kv_layout
enable_flashinfer_allreduce_fusion flashinfer_allreduce_fusion_backend enable_aiter_allreduce_fusion
enable_layernorm_sp enable_dense_mlp_attn_tp enable_nvidia_megakernel enable_amd_monokernel
enable_lean_attention triton_attention_reduce_in_fp32 triton_attention_split_tile_size enable_eplb
enable_waterfill radix_cache_backend prefill_only_disable_kv_cache enable_lora_overlap_loading
"""

# Fields with the values that they may have. Any other becomes the first.
ALLOWED: dict[str, tuple[object, ...]] = {
    "attn_cp_size": (1,),
    "attn_dp_size": (1,),
    "bf16_gemm_backend": ("auto",),
    "dcp_size": (1,),
    "dense_dwdp_size": (None, 1),
    "dwdp_size": (1,),
    "ep_size": (1,),
    "fp8_gemm_runner_backend": ("auto",),
    "hicache_io_backend": ("kernel",),
    "hicache_mem_layout": ("page_first",),
    "hicache_write_policy": ("write_through",),
    "lm_head_vp_size": (1,),
    "moe_a2a_backend": (None, "none"),
    "moe_dense_tp_size": (None,),
    "moe_dp_size": (1,),
    "startup_weight_load_mode": ("serial",),
    "triton_attention_num_kv_splits": (8,),
}
