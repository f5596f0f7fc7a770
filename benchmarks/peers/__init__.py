"""Other libraries' MoE layers. They need torch, which moe_jax itself never imports."""
