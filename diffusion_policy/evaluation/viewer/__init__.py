"""Showing datasets and robot trials in Rerun, optionally overlaid with a policy's detections and predicted actions."""
