"""The ways to compute the experts. They know nothing of meshes or Flax."""
