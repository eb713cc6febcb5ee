"""Action codecs, which convert recorded actions to what the denoiser learns, and back."""
