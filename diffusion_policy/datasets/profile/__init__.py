"""The robot profile: what each entry of the action commands, what answers it, and which entries are rotations."""
