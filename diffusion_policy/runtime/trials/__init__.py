"""Recording what a policy does on a robot, and marking whether it succeeded."""
