"""Practice in a simulator: actors play, a learner learns, and the best policy on selection seeds is kept."""
