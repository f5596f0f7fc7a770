"""SGLang's Triton fused MoE, taken unmodified from its wheel. Only torch and triton are needed.

Both GEMMs go through SGLang's ``invoke_fused_moe_kernel``, with its shipped tuning for the
H100 (else the H200, else its default). Six other tilings are tried too, and the fastest
is kept. The rest of the layer, which SGLang runs as CUDA extensions, is replaced in
SGLang's favour, so each figure is a lower bound on the time of its Triton backend:

* top-k routing and ``moe_align_block_size`` run outside the timed region;
* bf16 always uses SGLang's fused SwiGLU epilogue, which is off by default there;
* for fp8, ``silu_and_mul`` and the quantization after it are one Triton kernel, not two;
* that kernel and the top-k sum use programmatic dependent launch.

The bound says nothing about SGLang's other backends (Marlin for int4, DeepGEMM for fp8).
"""
