"""Intel Gaudi's software for the simulated card. It offers only calls that the real bridge has."""
