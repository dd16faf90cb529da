"""How a run is shown: console output, report.html, rankings, model cards and experiment trackers."""
