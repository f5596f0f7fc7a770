"""The public calls: checks, choice of backend, derivatives and JAX's transforms."""
