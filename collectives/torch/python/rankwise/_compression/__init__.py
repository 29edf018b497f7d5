"""Gradients that cross between hosts in fewer bytes, with error feedback."""
