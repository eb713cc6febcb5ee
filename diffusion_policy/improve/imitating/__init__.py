"""A policy trains on windows that were played in practice: its own successes, or what a teacher has labelled."""
