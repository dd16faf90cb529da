# Several trials at once on this machine, each on GPUs or cores of its own. See docs/sweeps.md.
defaults:
  - joblib

# -1 is one trial for each GPU, or two trials on a CPU.
n_jobs: -1
