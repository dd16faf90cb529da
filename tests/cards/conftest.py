# These need a card, real or simulated. `make gpu-check` and test_simulated.py name the folder to run them.
collect_ignore = ["cases"]
