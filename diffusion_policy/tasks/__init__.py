"""What is known about a task. The only importer of `pusht_sim` and `pusht_data`."""
