"""Reading one MoE layer from a Hugging Face safetensors checkpoint."""
