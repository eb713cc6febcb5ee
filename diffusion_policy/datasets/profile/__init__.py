"""The robot profile: what each action entry commands, which observed entry responds, and which are rotations."""
