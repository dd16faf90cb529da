"""Device types, their settings, and how to detect and choose one without importing torch."""
