"""Practice: improving a trained policy by reinforcement learning in a simulator.

`practise.py` sets a run up from `settings.py`. In `loop.py`, actors (`actors.py`) play episodes and send them
(`experience.py`) to a learner, and the best policy on the selection seeds is kept. There are three ways to learn:

- Chooser (apex, apex-ddpg, impala; for a team qmix, vdn, iql): the policy stays frozen and proposes chunks, and a
  small network learns which to take. See `chooser_setup.py`, `chooser_actor.py`, `chooser_learners.py` and `team.py`.
- Self-imitation (self): the policy trains on its own successes. See `imitation_data.py` and `imitation_learner.py`.
- Teacher (teacher): a small policy learns from the simulator's state (`teacher.py`) and is then distilled into the
  camera policy (`distillation.py`). Both train with the learner of self-imitation.
"""
