"""What Pallas lacks on any NVIDIA GPU, each with a plain twin where the interpreter needs one."""
