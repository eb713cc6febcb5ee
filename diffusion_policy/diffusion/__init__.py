"""Objectives, each with its ways of sampling. Any of them works with any denoiser."""
