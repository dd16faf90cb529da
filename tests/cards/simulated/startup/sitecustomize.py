"""Python runs this at start-up when its folder is on the path, so a run's ranks see the simulated card too."""

from tests.cards.simulated.machine import install

install()
