"""Reading and writing the MoE layers of Hugging Face checkpoints and PEFT adapters."""
