"""Multi-process training: the driver launches one worker per rank, and forwards backend calls to the workers."""
