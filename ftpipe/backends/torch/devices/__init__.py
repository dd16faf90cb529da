"""The torch-specific code for each device type: CPU, CUDA and Gaudi."""
