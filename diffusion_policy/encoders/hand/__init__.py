"""Encoders of crops centred on the robot's hands, which are found in each camera from the demonstrations alone."""
