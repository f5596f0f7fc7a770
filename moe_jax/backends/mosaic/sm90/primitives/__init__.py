"""What Pallas lacks around wgmma and its registers, each with a twin for the interpreter."""
