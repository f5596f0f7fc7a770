"""Quantised weights: one array type, its schemes, and the rounding of activations."""
