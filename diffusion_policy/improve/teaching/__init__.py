"""A teacher that reads the simulator's state learns the task, and then labels what the camera policy sees."""
