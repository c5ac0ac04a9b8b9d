"""Running a sampler: compiled blocks of transitions, threads, executors, draws, progress and checkpoints."""
