"""Measuring a policy: rollouts in a simulator, offline evaluation, comparisons, reports and the viewer."""
