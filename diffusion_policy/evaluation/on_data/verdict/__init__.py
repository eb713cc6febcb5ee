"""What the errors on recorded data say about a policy, in plain words."""
