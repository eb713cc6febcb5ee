"""Push-T compiled by numba, for many episodes at once. Nothing here checks its arguments: `pusht_sim.batch` does."""
