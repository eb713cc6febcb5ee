"""What the LeRobot plugin needs that does not need LeRobot."""
