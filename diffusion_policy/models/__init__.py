"""Encoders and denoisers. Tensors in, tensors out."""
