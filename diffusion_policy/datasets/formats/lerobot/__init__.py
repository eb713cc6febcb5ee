"""LeRobot datasets, versions 2.0 to 3.0, from a folder or the Hub."""
